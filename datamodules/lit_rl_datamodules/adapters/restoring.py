"""Which environments can be brought back to the middle of an episode, and those that save themselves."""

from typing import Any

import gymnasium as gym
from gymnasium import wrappers

from lit_rl_datamodules.adapters.layers import REWARD_NORMALIZERS, AnyEnv, layers, space_generators
from lit_rl_datamodules.support.packing import pack, unpack

OPT_IN = "replayable"
"""The key in `metadata` by which a class says that stepping it again has no side effects."""

_REPLAYABLE_MODULES = tuple(
    f"gymnasium.envs.{name}" for name in ("classic_control.", "toy_text.", "mujoco.", "box2d.lunar_lander")
)
_HARMLESS_MODULES = ("gymnasium.envs.", "gymnasium.wrappers.", "ale_py.", "lit_rl_datamodules.tasks.gymnasium_env")
_STATELESS = (
    *(wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics),
    *(wrappers.ClipAction, wrappers.RescaleAction, wrappers.ClipReward),
    *(wrappers.DtypeObservation, wrappers.FilterObservation, wrappers.FlattenObservation),
    *(wrappers.RescaleObservation, wrappers.ReshapeObservation),
)
_RESET_CLEARS = (wrappers.TimeLimit, wrappers.FrameStackObservation, wrappers.TimeAwareObservation)
"""Wrappers whose state a reset clears, so that playing the episode again restores it."""
_CLOCK = "_elapsed_steps"
"""Where `TimeLimit` counts the steps of an episode."""


class NotRestored(Exception):
    """Episodes in progress cannot go on. The message completes "because ..."."""


def saves_itself(layer: object) -> bool:
    return hasattr(layer, "state_dict") and hasattr(layer, "load_state_dict")


def not_replayable(*envs: gym.Env[Any, Any]) -> str | None:
    """The name of a layer into which actions must not be replayed, if there is one."""
    return next((type(layer).__name__ for env in envs for layer in layers(env) if not _is_replayable(layer)), None)


def _is_replayable(layer: Any) -> bool:
    kind = type(layer)
    return kind in _STATELESS + _RESET_CLEARS or kind.__module__.startswith(_REPLAYABLE_MODULES) or _opts_in(layer)


def is_harmless(env: gym.Env[Any, Any]) -> bool:
    """Whether it is known that any number of copies can run, and that its seed alone decides an episode."""
    return all(type(layer).__module__.startswith(_HARMLESS_MODULES) or _opts_in(layer) for layer in layers(env))


def _opts_in(layer: Any) -> bool:
    # A wrapper shows the metadata of what it wraps, which says nothing of the wrapper.
    inherited = isinstance(layer, gym.Wrapper) and layer.metadata is layer.env.metadata
    return not inherited and bool(layer.metadata.get(OPT_IN))


def not_saved(*envs: AnyEnv) -> str | None:
    """The name of a layer whose state `own_state` misses, if there is one."""
    others = (type(layer) for env in envs for layer in layers(env) if not saves_itself(layer))
    return next((kind.__name__ for kind in others if kind not in (*_STATELESS, wrappers.TimeLimit)), None)


def own_state(env: AnyEnv) -> dict[str, Any]:
    """What the layers save of themselves, the time limit's clock, rewards' statistics and the generators."""
    saving = [layer for layer in layers(env) if saves_itself(layer)]
    state: dict[str, Any] = {"layers": [], "clocks": [getattr(clock, _CLOCK) for clock in _clocks(env)]}
    state["statistics"] = pack([(each.mean, each.var, each.count) for each in _statistics(env)])
    state["spaces"] = pack([each.bit_generator.state for each in space_generators(env)] if saving else [])
    try:
        state["layers"] = [pack(layer.state_dict()) for layer in saving]
        state["np_random"] = pack(env.unwrapped.np_random) if saving else None
    except TypeError as error:
        state["problem"] = f"its `state_dict` cannot be saved: {error}"
    return state


def load_own_state(env: AnyEnv, state: dict[str, Any]) -> None:
    """The inverse of `own_state`, for an environment that has been reset."""
    saving = [layer for layer in layers(env) if saves_itself(layer)]
    for each, moments in zip(_statistics(env), unpack(state.get("statistics", [])), strict=False):
        each.mean, each.var, each.count = moments
    if "problem" in state or len(saving) != len(state["layers"]):
        raise NotRestored(state.get("problem", "its wrappers have changed"))
    if state["np_random"] is not None:
        env.unwrapped.np_random = unpack(state["np_random"])
    for generator, saved in zip(space_generators(env), unpack(state.get("spaces", [])), strict=False):
        generator.bit_generator.state = saved
    for clock, steps in zip(_clocks(env), state["clocks"], strict=False):
        setattr(clock, _CLOCK, steps)
    for layer, saved in zip(saving, state["layers"], strict=True):
        layer.load_state_dict(unpack(saved))


def _statistics(env: AnyEnv) -> list[Any]:
    return [layer.return_rms for layer in layers(env) if isinstance(layer, REWARD_NORMALIZERS)]


def _clocks(env: AnyEnv) -> list[Any]:
    return [layer for layer in layers(env) if type(layer) is wrappers.TimeLimit]
