"""The command `lit-rl plot`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import get_args

import numpy as np

from lit_rl.commands import COMMANDS
from lit_rl.commands.errors import warnings_as_notes
from lit_rl.curves.figure import draw
from lit_rl.curves.summary import Axis, Curve, learning_curves
from lit_rl.runs.layout import strict_json
from lit_rl.runs.outputs import output_format, write_table


def main(args: Sequence[str]) -> None:
    options = vars(_parser().parse_intermixed_args(args))
    output, title, table = (options.pop(name) for name in ("output", "title", "table"))
    if table:
        output_format(table, (".csv",), "--table")
    with warnings_as_notes():
        curves = learning_curves(**options)
        draw(curves, output, options["x"], options["confidence"], title)
    if table:
        write_table(table, _rows(curves, options["x"]))
    for curve in curves:
        print(strict_json(_last_point(curve, options["x"])).decode(), end="")


def _last_point(curve: Curve, axis: Axis) -> dict[str, object]:
    columns = {axis: curve.x, "iqm": curve.iqm, "low": curve.low, "high": curve.high}
    last = {name: float(values[-1]) if len(values) else None for name, values in columns.items()}
    if len(curve.runs) == 1:
        last |= {"low": None, "high": None}
    return {"label": curve.label, "task": curve.task, "metric": curve.metric, "runs": len(curve.runs), **last}


def _rows(curves: Sequence[Curve], axis: Axis) -> list[dict[str, object]]:
    """One for each point. A single run has no interval."""
    rows: list[dict[str, object]] = []
    for curve in curves:
        about = {"label": curve.label, "task": curve.task, "metric": curve.metric, "runs": len(curve.runs)}
        mean = np.mean([np.interp(curve.x, *run) for run in curve.runs], 0)
        columns = {axis: curve.x, "mean": mean, "iqm": curve.iqm}
        columns |= {"low": curve.low, "high": curve.high} if len(curve.runs) > 1 else {}
        rows += [about | dict(zip(columns, point, strict=True)) for point in np.transpose([*columns.values()]).tolist()]
    return rows


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lit-rl plot", description=COMMANDS["plot"].description)
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="Run folders, or folders with runs at any depth.")
    add("--output", default="curves.png", metavar="FILE", help="A .png, .svg, .pdf or .jpg file (curves.png).")
    add("--table", metavar="FILE", help="A .csv file for the points of the curves, with their means and intervals.")
    add("--metrics", nargs="+", action="extend", metavar="NAME", help="Logged names (val/return, else train/return).")
    add("--x", choices=get_args(Axis), default="steps", help="Environment steps (the default) or the time of training.")
    add("--labels", nargs="+", action="extend", metavar="TEXT", help="One for each folder, whose runs become a group.")
    add("--title", metavar="TEXT", help="Goes above the panels.")
    add("--confidence", type=float, default=0.95, metavar="SHARE", help="Of the interval (0.95).")
    add("--seed", type=int, default=0, metavar="N", help="Decides the bootstrap's resamples (0).")
    return parser
