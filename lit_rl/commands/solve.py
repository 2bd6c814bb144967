"""The command `lit-rl solve`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from lit_rl.commands import COMMANDS
from lit_rl.commands.errors import warnings_as_notes
from lit_rl.commands.loading import add_model_flags, given, load_model
from lit_rl.runs.outputs import PICTURES, output_format
from lit_rl.solving.solver import Solver
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.support.checkpoint_file import read_checkpoint


def main(args: Sequence[str]) -> None:
    options = _parser().parse_args(list(args))
    if plot := options.plot and Path(options.plot):
        output_format(plot, PICTURES, "--plot")
    with warnings_as_notes():
        checkpoint = read_checkpoint(options.ckpt_path)
        solver = Solver.load(checkpoint, options.device, load_model(checkpoint, options), **given(options.data))
        if plot:
            solver.check_can_plot()
        problems = solver.read(*options.instances)
    for number, problem in enumerate(problems, 1):
        result = solver.solve(problem, options.samples, options.decoding, options.seed)
        costs = {"name": result.name, "cost": result.cost, "baseline_cost": result.baseline_cost, **result.details}
        print(json.dumps(costs | {"seconds": round(result.seconds, 4), "solution": result.solution}), flush=True)
        if plot:
            solver.plot(problem, result, plot.with_stem(f"{plot.stem}_{number}") if len(problems) > 1 else plot)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lit-rl solve", description=COMMANDS["solve"].description)
    add = parser.add_argument
    add_model_flags(parser)
    add("--instances", required=True, nargs="+", metavar="FILE", help="Files in the task's format.")
    parser.add_method_arguments(Solver, "solve", skip={"problem", "seed"}, as_group=False)
    add("--seed", "--seed_everything", type=Count, default=0, metavar="N", help="Decides the samples and starts.")
    add("--plot", metavar="FILE", help="A picture to draw. Those of several instances are numbered from 1.")
    add("--device", default="cpu", help="Where the policy runs.")
    add("--data.env", help="Your own task as module:Class, which a checkpoint cannot import.")
    add("--data.env_kwargs", type=dict[str, Any], help="Keywords for the task, which update the saved ones.")
    return parser
