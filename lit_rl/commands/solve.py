"""The command `lit-rl solve`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from lit_rl.commands import COMMANDS
from lit_rl.commands.errors import warnings_as_notes
from lit_rl.commands.loading import add_model_flags, given, load_model
from lit_rl.runs.outputs import PICTURES, output_format
from lit_rl.solving.loading import pretrained, pretrained_files
from lit_rl.solving.outputs import numbered, suffixes
from lit_rl.solving.results import Result
from lit_rl.solving.solver import Solver
from lit_rl_datamodules import Problem
from lit_rl_datamodules.checks import Count, InputError
from lit_rl_datamodules.support.checkpoint_file import read_checkpoint

SEARCH_OPTIONS = ("samples", "decoding", "seed", "seconds", "iterations")


def main(args: Sequence[str]) -> None:
    options = _parser().parse_args(list(args))
    if bool(options.ckpt_path) == bool(options.pretrained):
        names = ", ".join(pretrained_files())
        raise InputError(f"Give either --pretrained with a name ({names}), or --ckpt_path with a checkpoint.")
    with warnings_as_notes():
        checkpoint = read_checkpoint(options.ckpt_path or pretrained(options.pretrained))
        solver = Solver.load(checkpoint, options.device, load_model(checkpoint, options), **given(options.data))
        _check_outputs(solver, options)
        problems = solver.read(*options.instances)
    search, solved = {key: options[key] for key in SEARCH_OPTIONS}, []
    found = _fronts(solver, problems, search, options.front) if options.front else solver.solve_all(problems, **search)
    for problem, result in found:
        print(json.dumps(result.as_json()), flush=True)
        solved.append((problem, result))
    if options.output:
        solver.write(solved, options.output)
    for (problem, result), path in zip(solved, numbered(options.plot, len(solved)) if options.plot else ()):  # noqa: B905
        solver.plot(problem, result, path)


def _fronts(
    solver: Solver, problems: Sequence[Problem], search: dict[str, Any], picture: str
) -> Iterator[tuple[Problem, Result]]:
    for problem, path in zip(problems, numbered(picture, len(problems)), strict=True):
        yield from (front := solver.front(problem, **search))
        solver.plot_front(problem, [result for _, result in front], path)


def _check_outputs(solver: Solver, options: Namespace) -> None:
    """Refuse what cannot be written before the work that it would waste."""
    if options.plot:
        output_format(options.plot, PICTURES, "--plot")
        solver.check_can("plot")
    if options.front:
        output_format(options.front, PICTURES, "--front")
        solver.check_can("trade_offs")
    if options.output:
        output_format(options.output, suffixes(solver.task), "--output")
        if Path(options.output).resolve() in {Path(each).resolve() for each in options.instances}:
            raise InputError(f"--output would overwrite the instance file {options.output}. Choose another name.")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lit-rl solve", description=COMMANDS["solve"].description)
    add = parser.add_argument
    add("--pretrained", metavar="NAME", help=f"Installed weights: {', '.join(pretrained_files())}.")
    add_model_flags(parser, needs_path=False)
    add("--instances", required=True, nargs="+", metavar="FILE", help="Files in the task's format.")
    parser.add_method_arguments(Solver, "solve", skip={"problem", "seed"}, as_group=False)
    add("--seed", "--seed_everything", type=Count, default=0, metavar="N", help="Decides the samples and the search.")
    add("--output", metavar="FILE", help="A file for the solutions: .csv, .json, or for routing .tour or .sol.")
    add("--plot", metavar="FILE", help="A picture to draw. Those of several instances are numbered from 1.")
    add("--front", metavar="FILE", help="Solve from the fastest schedule to the cheapest, and draw that front.")
    add("--device", default="cpu", help="Where the policy runs.")
    add("--data.env", help="Your own task as module:Class, which a checkpoint cannot import.")
    add("--data.env_kwargs", type=dict[str, Any], help="Keywords for the task, which update the saved ones.")
    return parser
