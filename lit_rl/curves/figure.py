"""The picture of learning curves."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lit_rl.curves.runs import Array
from lit_rl.curves.summary import Axis, Curve, learning_curves
from lit_rl.runs.outputs import PICTURES, PathLike, output_format

if TYPE_CHECKING:  # matplotlib is slow to import, so each function imports what it needs
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6A3D9A", "#4D4D4D")
"""Most are Okabe and Ito's, which readers with any kind of colour vision can tell apart."""
_DASHES = ("-", "--", ":", "-.")
_INK, _FAINT = "#262626", "#666666"
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "axes.edgecolor": "#B3B3B3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.xmargin": 0.02,
    "figure.constrained_layout.w_pad": 0.1,
    "figure.constrained_layout.h_pad": 0.08,
}
_LEGEND: Any = {"loc": "outside lower center", "frameon": False, "title_fontsize": 8}


def plot_curves(
    folders: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    metrics: str | Sequence[str] | None = None,
    *,
    x: Axis = "steps",
    labels: Sequence[str] | None = None,
    title: str | None = None,
    confidence: float = 0.95,
    seed: int = 0,
) -> Figure:
    """Draw `learning_curves`, which describes the other arguments, with a panel for each task and metric.

    Args:
        output: A file to write, whose suffix chooses the format.
        title: Goes above the panels.
    """
    curves = learning_curves(folders, metrics, x=x, labels=labels, confidence=confidence, seed=seed)
    return draw(curves, output, x, confidence, title)


def draw(curves: Sequence[Curve], output: PathLike | None, x: Axis, confidence: float, title: str | None) -> Figure:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if output is not None:
        output_format(output, PICTURES)
    metrics, tasks = (list(dict.fromkeys(getattr(curve, name) for curve in curves)) for name in ("metric", "task"))
    panels = [(metric, task) for metric in metrics for task in tasks]
    columns = len(tasks) if len(metrics) > 1 < len(tasks) else 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    styles = {
        label: {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)]}
        for index, label in enumerate(dict.fromkeys(curve.label for curve in curves))
    }
    with rc_context(_STYLE):
        figure = Figure(figsize=(7.2, 3.9) if len(panels) == 1 else (4.2 * columns, 3.3 * rows), layout="constrained")
        for index, (metric, task) in enumerate(panels, 1):
            if shown := [curve for curve in curves if (curve.metric, curve.task) == (metric, task)]:
                axes = figure.add_subplot(rows, columns, index)
                heading = textwrap.fill(task, 40) if metric == metrics[0] else ""
                axes.set(title=heading, ylabel=textwrap.fill(metric, 36))
                _draw_panel(axes, shown, styles, x)
        if title:
            figure.suptitle(textwrap.fill(title, int(9 * figure.get_figwidth())), fontsize=13, fontweight="bold")
        _add_legend(figure, curves, styles, confidence)
        if output is not None:
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(output, dpi=160)
    return figure


def _draw_panel(axes: Axes, curves: Sequence[Curve], styles: dict[str, Any], x: Axis) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    end = max(at[-1] for curve in curves for at, _ in curve.runs)
    unit, name = 1, "Environment steps"
    if x == "time":
        unit, word = (3600, "hours") if end > 7200 else (60, "minutes") if end > 180 else (1, "seconds")
        name = f"Training time ({word})"
    else:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    for curve in curves:
        style = styles[curve.label]
        if len(curve.x) > 1 and len(curve.runs) > 1:
            axes.fill_between(curve.x / unit, curve.low, curve.high, color=style["color"], alpha=0.16, linewidth=0)
        elif len(curve.runs) > 1:
            axes.vlines(curve.x / unit, curve.low, curve.high, color=style["color"], alpha=0.3, linewidth=5)
        axes.plot(curve.x / unit, curve.iqm, linewidth=1.9, marker="o" if len(curve.x) == 1 else "", zorder=3, **style)
        for at, values in _leftovers(curve):
            axes.plot(at / unit, values, linewidth=0.7, alpha=0.45, marker="." if len(at) == 1 else "", **style)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10], integer=x == "steps"))
    axes.set_xlabel(name)
    if axes.dataLim.x0 < end / unit / 2:
        axes.set_xlim(left=0)
    axes.grid(color="#E8E8E8", linewidth=0.8)
    axes.tick_params(length=0, pad=5, labelsize=9, labelcolor=_FAINT)


def _leftovers(curve: Curve) -> list[tuple[Array, Array]]:
    """The parts of single runs before and after the range that all cover, each joined to that range."""
    if not len(curve.x):
        return curve.runs
    parts = []
    for at, values in curve.runs:
        for part in (np.append(at[at < curve.x[0]], curve.x[0]), np.append(curve.x[-1], at[at > curve.x[-1]])):
            if np.ptp(part) > 0.01 * np.ptp(curve.x):  # any less would be a speck
                parts.append((part, np.interp(part, at, values)))
    return parts


def _add_legend(figure: Figure, curves: Sequence[Curve], styles: dict[str, Any], confidence: float) -> None:
    """Put the legend below the panels, where it hides no curve. The figure grows by its height."""
    from matplotlib.lines import Line2D

    room, texts, notes = int(11.5 * figure.get_figwidth()), [], []
    for label in styles:
        counts = sorted({len(curve.runs) for curve in curves if curve.label == label})
        count = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
        texts.append(textwrap.fill(f"{label} ({count} {'run' if count == '1' else 'runs'})", room - 8))
    if any(len(curve.runs) > 1 and len(curve.x) for curve in curves):
        notes.append(f"Interquartile mean and {100 * confidence:g}% bootstrap interval over runs.")
    if any(_leftovers(curve) for curve in curves):
        notes.append("Thin lines: single runs, where not all have data.")
    rows = math.ceil(len(texts) / max(1, room // (max(map(len, texts)) + 7)))
    lines = [Line2D([], [], linewidth=2.4, **style) for style in styles.values()]
    legend = figure.legend(lines, texts, ncols=math.ceil(len(texts) / rows), title=" ".join(notes), **_LEGEND)
    legend.get_title().set_color(_FAINT)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
