"""Between environments and their names, as a user or a checkpoint gives them. Nothing here makes an environment."""

import difflib
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv, VectorWrapper

from lit_rl_datamodules.adapters.agents.library import base_classes, known_ids, registered
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.support.names import find_imported, import_named, load_plugins, name_of
from lit_rl_datamodules.support.plain import UNSAVED, supply_again
from lit_rl_datamodules.tasks.base import TensorTask
from lit_rl_datamodules.tasks.gymnasium_env import make_task_env


def wrapper_pairs(wrappers: Iterable[Any], name: str = "wrappers") -> list[tuple[Any, dict[str, Any]]]:
    """Each entry of the argument `wrappers` as the wrapper, or its name, and its keywords."""
    if isinstance(wrappers, str | Mapping) or not isinstance(wrappers, Iterable):
        raise InputError(f"`{name}` must be a list, not {wrappers!r}.")
    tables = [wrapper if isinstance(wrapper, Mapping) else {wrapper: None} for wrapper in wrappers]
    if wrong := [table for table in tables if not all(isinstance(each, Mapping | None) for each in table.values())]:
        raise InputError(f"An entry of `{name}` takes a dict of keywords, unlike {wrong[0]!r}.")
    return [(wrapper, dict(kwargs or {})) for table in tables for wrapper, kwargs in table.items()]


def _spec(env_id: str) -> EnvSpec | None:
    """The spec of an id, or of its newest version if it gives none."""
    versions = [spec for key, spec in gym.registry.items() if env_id in (key, key.rpartition("-v")[0])]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def find_env(name: str) -> Any:
    """The spec, class or function that a user's name for an environment stands for."""
    load_plugins()
    module, _, last = name.rpartition(":")
    # Importing the module registers its ids. Anything else in it is a class or a function.
    if module and (hasattr(import_named("env", f"{module}:"), last) or not (_spec(last) or registered(last))):
        return import_named("env", name)
    if found := _spec(last) or registered(last):
        return found
    close = difflib.get_close_matches(name, [*gym.registry, *known_ids()], n=3)
    hint = f"Did you mean {' or '.join(close)}?" if close else "Name a class as `module:Class`."
    raise InputError(f"No environment is registered as {name!r}. {hint}")


def identity_of(source: Any) -> str | None:
    """The id or class of an environment, if that is known without making one."""
    if isinstance(source, gym.Env | VectorEnv):
        source = getattr(source, "spec", None)
    return source.id if isinstance(source, EnvSpec) else name_of(source) if isinstance(source, type) else None


def display_name(env: Any) -> str:
    """What messages call any form of `env`."""
    if isinstance(env, TensorTask):
        return type(env).__name__
    if isinstance(env, gym.Env | VectorEnv):
        return identity_of(env) or type(env.unwrapped).__name__
    return str(getattr(getattr(env, "func", env), "__name__", env))


def task_class(source: Any) -> type[TensorTask] | None:
    """The tensor task's class behind an id of `register_task`, a task to copy, or a class with some of its keywords."""
    source = source.entry_point if isinstance(source, EnvSpec) else source
    if isinstance(source, partial) and source.func is make_task_env:
        source = pkgutil.resolve_name(task) if isinstance(task := source.args[0], str) else task
    elif isinstance(source, partial):
        source = next((type(each) for each in source.args if isinstance(each, TensorTask)), source.func)
    return source if isinstance(source, type) and issubclass(source, TensorTask) else None


def saved_arguments(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A datamodule's arguments from a checkpoint, with those `given` in their place. Unknown code is refused."""
    restored = {name: value for name, value in saved.items() if name not in given}
    missing = {name for name, value in restored.items() if value == UNSAVED}
    for name in ("env", "eval_env"):
        if restored.get(name) is not None:
            restored[name] = _known_env(restored[name])
            missing |= set() if restored[name] else {name}
    missing.update(n for n in ("wrappers", "train_wrappers") if restored.get(n) and not _known_wrappers(restored[n]))
    if missing:
        raise supply_again(sorted(missing), saved, "data")
    return {**restored, **given}


def _known_env(name: object) -> str | type | None:
    """The registered id or imported class that a checkpoint's `name` stands for. It imports only plugins."""
    if not isinstance(name, str):
        return None
    load_plugins()
    module, _, env_id = name.rpartition(":")
    # A user's `envs:Pendulum` must not pass for Gymnasium's Pendulum-v1.
    in_gymnasium = module in sys.modules and env_id in gym.registry if module else _spec(env_id)
    is_id = in_gymnasium or ("/" in env_id and registered(env_id))
    classes = (find_imported(name, base) for base in (gym.Env, VectorEnv, TensorTask, *base_classes()))
    return next(filter(None, classes), env_id if is_id else None)


def _known_wrappers(wrappers: Any) -> bool:
    """Whether a checkpoint's `wrappers` name only imported wrapper classes."""
    return isinstance(wrappers, list | tuple) and all(
        find_imported(name, gym.Wrapper, gym.wrappers) or find_imported(name, VectorWrapper)
        for name, _ in wrapper_pairs(wrappers)
    )
