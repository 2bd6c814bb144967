"""A model's episodes, played one at a time with a picture of every state."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl.algorithms import load
from lit_rl.checkpoints.format import Checkpoint
from lit_rl.core.acting import actor_for
from lit_rl.core.algorithm import Algorithm
from lit_rl.networks.policy import Policy
from lit_rl.playback.screens import Screen, WindowClosed, no_window, video_file, window
from lit_rl_datamodules import Collector, EnvDataModule, Episode, InputError, checks
from lit_rl_datamodules.adapters.base import seed_globals
from lit_rl_datamodules.adapters.factory import EnvFactory
from lit_rl_datamodules.adapters.fingerprints import different_tasks
from lit_rl_datamodules.adapters.rendering import Camera, drawing, has_display
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.source import Spaces
from lit_rl_datamodules.support.checkpoint_file import Source, read_checkpoint


def play(
    model: Algorithm | Source,
    output: str | os.PathLike[str] | None = None,
    *,
    task: EnvDataModule | None = None,
    episodes: Count = 1,
    seed: Count | None = None,
    max_steps: Count | None = None,
    deterministic: bool | None = None,
    fps: float | None = None,
    on_episode: Callable[[int, Episode], None] | None = None,
) -> list[Episode]:
    """Show episodes in a window, or record them. This changes neither the model nor the global generators.

    Args:
        model: A trained model, or its checkpoint.
        output: A video to write, ending in `.mp4` or `.gif`. Without one a window opens.
        task: Its evaluation environment is played. By default the checkpoint's, or the one the model last ran with.
        episodes: How many to play, one after the other.
        seed: That of the first episode; the others count up from it. By default the task's `eval_seed`.
        max_steps: Where an episode is cut off. By default as in validation.
        deterministic: Take the most likely actions rather than samples. By default as in validation.
        fps: Steps in a second of video. By default the environment's `render_fps`.
        on_episode: Called with each episode's seed and result as it ends.

    Returns:
        The episodes that ended before the window was closed.
    """
    if output is None and not has_display():
        raise no_window("there is no display")
    episodes = checks.count("episodes", episodes, high=2**31)
    max_steps = None if max_steps is None else checks.count("max_steps", max_steps)
    fps = None if fps is None else checks.number("fps", fps, 0.1, 1000)
    played = []
    with ExitStack() as stack:
        stack.enter_context(isolate_rng())
        stack.enter_context(drawing())
        if not isinstance(model, Algorithm):
            checkpoint = read_checkpoint(model)
            model, task = load(checkpoint), task or saved_datamodule(checkpoint, {})
        datamodule = task or last_datamodule(model)
        datamodule.take_changes()
        deterministic = datamodule.eval_deterministic if deterministic is None else deterministic
        first = datamodule.eval_seed if seed is None else checks.count("seed", seed, 0, 2**32)
        datamodule.match_spaces_of(model)
        camera = Camera(datamodule.eval_factory, datamodule.eval_seed)
        stack.enter_context(closing(camera.envs))
        policy, cap, rate = (
            policy_for(model, camera, datamodule),
            max_steps or datamodule.eval_max_steps,
            fps or camera.fps,
        )
        screen = stack.enter_context(window(camera.name, rate) if output is None else video_file(output, rate))
        with suppress(WindowClosed):
            for number in range(first, first + episodes):
                played.append(film(policy, camera, screen, number, cap, deterministic))
                if on_episode:
                    on_episode(number, played[-1])
    if max_steps is None and (cut := next((episode for episode in played if episode.capped), None)):
        rank_zero_warn(
            f"An episode was cut off after {cut.length:,} steps. Raise `max_steps` (--max_steps) to see more."
        )
    return played


def policy_for(model: Algorithm, camera: Camera, datamodule: EnvDataModule) -> Policy[Any]:
    """The model's policy in evaluation mode, if it can act in the camera's environment. A game gets its opponent."""
    model.check_built()
    model.use_spaces(Spaces(camera.envs.observation_space, camera.envs.action_space, camera.name))
    datamodule.seat_opponent(camera.envs, model.opponent_from)
    return model.policy.eval()


def film(
    policy: Policy[Any], camera: Camera, screen: Screen, seed: int, max_steps: int | None, deterministic: bool = True
) -> Episode:
    """Play the episode with this seed, and show its first state and each one after. It seeds the global generators."""
    collector = Collector(camera.envs, policy.anchor.device, policy.anchor.dtype)
    seed_globals(seed)
    with collector.plain_modes():
        collector.reset(seed, [0])
        act = actor_for(policy, collector, None if deterministic else torch.Generator().manual_seed(seed))
        screen(camera.frame())
        return collector.play(act, max_steps or camera.envs.step_cap, lambda step: screen(camera.frame()))[0]


def saved_datamodule(source: Source, data: Mapping[str, Any]) -> EnvDataModule:
    """A checkpoint's task. `env` replaces its evaluation environment, and `env_kwargs` update that one's keywords."""
    checkpoint = Checkpoint.read(source)
    saved, changes = checkpoint.data_arguments, {"train_wrappers": None, **data}
    if "env" in data:
        other = different_tasks(checkpoint.header["task"], EnvFactory(data["env"], None, []).identity)
        dropped = ["env_kwargs"] if other else []
        dropped += ["eval_env", "eval_env_kwargs"] if other or saved["eval_env"] else []
        changes = dict.fromkeys(dropped) | changes
        saved = saved | dict.fromkeys(dropped)
    for name in ("env_kwargs", "eval_env_kwargs") if "env_kwargs" in data else ():
        changes[name] = (saved[name] if isinstance(saved[name], dict) else {}) | data["env_kwargs"]
    return EnvDataModule.load_from_checkpoint(checkpoint.entries, **changes)


def last_datamodule(model: Algorithm) -> EnvDataModule:
    """The environments that the model runs with, or last ran with."""
    with suppress(RuntimeError, InputError):  # it may have no Trainer
        if isinstance(datamodule := model.data_source, EnvDataModule):
            return datamodule
    raise InputError("Give the checkpoint, or a `task` such as `EnvDataModule('CartPole-v1')`.")
