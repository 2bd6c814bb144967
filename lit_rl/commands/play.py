"""The command `lit-rl play`."""

import sys
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from jsonargparse import ArgumentParser

from lit_rl.commands import COMMANDS
from lit_rl.commands.loading import add_model_flags, given, load_model
from lit_rl.playback.episodes import play, saved_datamodule
from lit_rl_datamodules import Episode
from lit_rl_datamodules.adapters.rendering import drawing
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.support.checkpoint_file import read_checkpoint


def main(args: Sequence[str]) -> None:
    options = _parser().parse_args(list(args))
    checkpoint = read_checkpoint(options.ckpt_path)
    with drawing():  # the user's module may import a renderer
        model, datamodule = load_model(checkpoint, options), saved_datamodule(checkpoint, given(options.data))
    settings = {name: options[name] for name in ("output", "episodes", "seed", "max_steps", "fps")}
    try:
        played = play(
            model, task=datamodule, deterministic=False if options.stochastic else None, on_episode=_report, **settings
        )
    except KeyboardInterrupt:
        sys.exit(130)
    if len(played) > 1:
        print(f"mean return {fmean(episode.total_reward for episode in played):.6g} over {len(played)} episodes")
    if options.output:
        print(f"wrote {options.output}")


def _report(seed: int, episode: Episode) -> None:
    note = ", cut off" if episode.capped else ""
    print(f"seed {seed}: return {episode.total_reward:.6g}, {episode.length:,} steps{note}", flush=True)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lit-rl play", description=COMMANDS["play"].description)
    add_model_flags(parser)
    add = parser.add_argument
    add("--output", metavar="FILE", help="Record to this .mp4 or .gif, and open no window.")
    add("--episodes", type=Count, default=1, metavar="N", help="How many to play.")
    add("--seed", type=Count | None, metavar="N", help="That of the first episode. By default as in validation.")
    add("--max_steps", type=Count | None, metavar="N", help="Where an episode is cut off. By default likewise.")
    add("--stochastic", action="store_true", help="Sample actions in place of taking the most likely ones.")
    add("--fps", type=float | None, help="Steps in a second. By default the environment's `render_fps`.")
    add("--data.env", help="Another environment, or your own as module:Class, which a checkpoint cannot import.")
    add("--data.env_kwargs", type=dict[str, Any], help="Keywords for the environment, which update the saved ones.")
    add("--data.eval_opponent", metavar="FILE", help="In a game, the checkpoint to play against, or `random`.")
    add("--data.wrappers", type=list[str | dict[str, Any]], help="In place of the saved wrappers.")
    return parser
