"""The command `lit-rl export`."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from lit_rl.commands import COMMANDS
from lit_rl.commands.errors import warnings_as_notes
from lit_rl.commands.loading import add_model_flags, load_model
from lit_rl.exporting.writing import export


def main(args: Sequence[str]) -> None:
    options = _parser().parse_args(list(args))
    with warnings_as_notes():
        signature = export(load_model(options.ckpt_path, options), *options.output)
    for port in signature.inputs:
        print(f"input  {port}")
    for port in signature.outputs:
        print(f"output {port}")
    for path in options.output:
        print(f"wrote  {path}, checked against `predict`")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lit-rl export", description=COMMANDS["export"].description)
    add_model_flags(parser)
    parser.add_argument(
        "--output", required=True, nargs="+", action="extend", metavar="FILE", help="Each ends in .onnx or .pt2."
    )
    return parser
