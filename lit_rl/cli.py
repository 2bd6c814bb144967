"""The command `lit-rl`. It imports PyTorch only once it knows which subcommand to run."""

import argparse
import atexit
import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

from lit_rl.commands import COMMANDS, FIT_HELP


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line, or `args`, with the working folder importable."""
    given = sys.argv[1:] if args is None else list(args)
    command = COMMANDS[_parser().parse_args(given[:1]).command]
    if given[0] == "fit" and {"-h", "--help"} & set(given):
        print(FIT_HELP, end="")
        sys.exit(0)
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    with _kept_for_good() if args is None else nullcontext():
        module = import_module(f"lit_rl.commands.{command.module}")
        from lit_rl.commands.configs import check_flags_and_configs
        from lit_rl.commands.errors import as_message
    with as_message():
        check_flags_and_configs(given[1:])
        if command.module == "trainer":
            module.main(None if args is None else given)  # LightningCLI wants to read `sys.argv` for itself
        else:
            module.main(given[1:])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lit-rl",
        description="Reinforcement learning with PyTorch Lightning.",
        epilog="Each command has its own --help. `lit-rl fit --model.help PPO` lists an algorithm's options.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.description)
    return parser


@contextmanager
def _kept_for_good() -> Iterator[None]:
    """Hide what is made here from the garbage collector, whose searches take a third of the imports' time."""
    atexit.register(_release_for_triton)  # before any library's handler, so that it runs after them all
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _release_for_triton() -> None:
    """Let Python free the frozen objects as it ends, or nanobind reports Triton's classes among them as leaks."""
    if "triton" in sys.modules:  # it takes a second
        gc.disable()  # which spares only the search before the modules are dropped, when nearly all is still in use
        gc.unfreeze()
