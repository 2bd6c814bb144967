"""The command `lit-rl record`."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from jsonargparse import ArgumentParser

from lit_rl.commands import COMMANDS
from lit_rl.commands.loading import add_model_flags, given, load_model
from lit_rl.playback.episodes import saved_datamodule
from lit_rl.playback.recording import record
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.support.checkpoint_file import read_checkpoint


def main(args: Sequence[str]) -> None:
    options = _parser().parse_args(list(args))
    checkpoint = read_checkpoint(options.ckpt_path)
    model, task = load_model(checkpoint, options), saved_datamodule(checkpoint, given(options.data))
    settings = {"episodes": options.episodes, "seed": options.seed, "deterministic": not options.stochastic}
    played = record(model, options.output, task=task, **settings)
    steps, mean = sum(each.length for each in played), fmean(each.total_reward for each in played)
    print(f"wrote {options.output}: {len(played):,} episodes, {steps:,} steps, mean return {mean:.6g}")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lit-rl record", description=COMMANDS["record"].description)
    add_model_flags(parser)
    add = parser.add_argument
    add("--output", required=True, metavar="FILE", help="The .npz file to write.")
    add("--episodes", type=Count, default=20, metavar="N", help="How many to play.")
    add("--seed", type=Count, default=0, metavar="N", help="Decides the episodes, which are not those of validation.")
    add("--stochastic", action="store_true", help="Sample actions in place of taking the most likely ones.")
    add("--data.env", help="Another environment, or your own as module:Class, which a checkpoint cannot import.")
    add("--data.env_kwargs", type=dict[str, Any], help="Keywords for the environment, which update the saved ones.")
    add("--data.wrappers", type=list[str | dict[str, Any]], help="In place of the saved wrappers.")
    return parser
