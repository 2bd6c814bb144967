"""The flags with which a command finds a checkpoint's model, and the user's code in it."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace

from lit_rl import algorithms
from lit_rl.checkpoints.arguments import CODE
from lit_rl.core.algorithm import Algorithm
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.checkpoint_file import Source
from lit_rl_datamodules.support.names import import_named


def add_model_flags(parser: ArgumentParser, needs_path: bool = True) -> None:
    add = parser.add_argument
    add("--ckpt_path", required=needs_path, help="A checkpoint of any algorithm.")
    add("--model", dest="algorithm", help="Your own algorithm as module:Class, which a checkpoint cannot import.")
    for name in CODE:
        if name != "optimizer":
            add(f"--model.{name}", dest=f"code.{name}", metavar="NAME", help=f"Your own `{name}`, likewise.")


def given(section: Namespace) -> dict[str, Any]:
    """The flags of a section that were set."""
    return {name: value for name, value in vars(section).items() if value is not None}


def algorithm_named(name: str) -> type[Algorithm]:
    """The class that `--model` names."""
    named = import_named("model", name, algorithms)
    if not (isinstance(named, type) and issubclass(named, Algorithm)):
        raise InputError(f"--model names {name}, which is no algorithm. Give its class, as module:Class.")
    return named


def load_model(checkpoint: Source, options: Namespace) -> Algorithm:
    cls = Algorithm if options.algorithm is None else algorithm_named(options.algorithm)
    return cls.load_from_checkpoint(checkpoint, **given(options.code))
