"""A model's episodes, played one at a time with a picture of every state."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl.core.algorithm import Algorithm, load
from lit_rl.networks.policy import Policy
from lit_rl.playback.screens import Screen, WindowClosed, no_window, video_file, window
from lit_rl_datamodules import Actor, Collector, EnvDataModule, Episode, InputError, checks
from lit_rl_datamodules.adapters.base import seed_globals
from lit_rl_datamodules.adapters.factory import EnvFactory, different_tasks
from lit_rl_datamodules.adapters.rendering import Camera, drawing, has_display
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.support.checkpoint_file import DATA_KEY, KEY, Source, read_checkpoint


def play(
    model: Algorithm | Source,
    output: str | os.PathLike[str] | None = None,
    *,
    task: EnvDataModule | None = None,
    episodes: Count = 1,
    seed: Count | None = None,
    max_steps: Count | None = None,
    deterministic: bool = True,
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
        deterministic: Take the most likely actions rather than samples.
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
            model, task = load(checkpoint), task or saved_task(checkpoint, {})
        task = task or _last_task(model)
        task.take_changes()
        first = task.eval_seed if seed is None else checks.count("seed", seed, 0, 2**32)
        camera = Camera(task.eval_factory, task.eval_seed)
        stack.enter_context(closing(camera.envs))
        rate = fps or camera.fps
        screen = stack.enter_context(window(camera.name, rate) if output is None else video_file(output, rate))
        with suppress(WindowClosed):
            for number in range(first, first + episodes):
                played.append(film(model, camera, screen, number, max_steps or task.eval_max_steps, deterministic))
                if on_episode:
                    on_episode(number, played[-1])
    if max_steps is None and (cut := next((episode for episode in played if episode.capped), None)):
        rank_zero_warn(
            f"An episode was cut off after {cut.length:,} steps. Raise `max_steps` (--max_steps) to see more."
        )
    return played


def film(
    model: Algorithm, camera: Camera, screen: Screen, seed: int, max_steps: int | None, deterministic: bool = True
) -> Episode:
    """Play the episode with this seed, and show its first state and each one after. It seeds the global generators."""
    envs = camera.envs
    model.check_built()
    model.check_spaces(envs.observation_space, envs.action_space, envs.name)
    policy, cap = model.policy.eval(), max_steps or envs.step_cap
    collector = Collector(envs, policy.anchor.device, policy.anchor.dtype)
    seed_globals(seed)
    with collector.plain_modes():
        collector.reset(seed, [0])
        act = model.exploit(*collector.inputs)
        if not deterministic:
            act = _sampler(policy, collector, torch.Generator().manual_seed(seed))
        screen(camera.frame())
        for _, ended in collector.episodes(act, cap):
            screen(camera.frame())
            if ended:
                return ended[0]
    return collector.cut_off(0)


def _sampler(policy: Policy[Any], collector: Collector, generator: torch.Generator) -> Actor:
    act = policy.actor_for(*collector.inputs)
    return lambda: act(policy.noise(collector.envs.num_envs, generator))


def saved_task(checkpoint: dict[str, Any], data: Mapping[str, Any]) -> EnvDataModule:
    """A checkpoint's task. `env` replaces its evaluation environment, and `env_kwargs` update that one's keywords."""
    saved, changes = checkpoint[DATA_KEY], dict(data)
    if "env" in data:
        other = different_tasks(checkpoint[KEY]["task"], EnvFactory(data["env"], None, []).identity)
        dropped = ["env_kwargs"] if other else []
        dropped += ["eval_env", "eval_env_kwargs"] if other or saved["eval_env"] else []
        changes = dict.fromkeys(dropped) | changes
        saved = saved | dict.fromkeys(dropped)
    for name in ("env_kwargs", "eval_env_kwargs") if "env_kwargs" in data else ():
        changes[name] = (saved[name] if isinstance(saved[name], dict) else {}) | data["env_kwargs"]
    return EnvDataModule.load_from_checkpoint(checkpoint, **changes)


def _last_task(model: Algorithm) -> EnvDataModule:
    try:
        return model.task
    except RuntimeError, InputError:  # it has no Trainer
        raise InputError("Give the checkpoint, or a `task` such as `EnvDataModule('CartPole-v1')`.") from None
