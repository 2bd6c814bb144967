"""Whether two datamodules describe the same task, also where their arguments are not plain data."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lit_rl_datamodules.plain import UNSAVED
from lit_rl_datamodules.tasks import TensorTask

TRAINING = ("env", "env_kwargs", "wrappers")
"""The datamodule's arguments that say what is learned."""
EVALUATION = ("eval_env", "eval_env_kwargs", "eval_max_steps")
"""The others on which the meaning of a score depends."""

_MAX_DEPTH = 8


def fingerprints(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Plain data for each of a datamodule's arguments that make up the task. Equal spellings give equal data."""
    found = {name: arguments.get(name) for name in (*TRAINING, *EVALUATION)}
    # An argument that a checkpoint could not save stays unknown.
    known = {name: value for name, value in found.items() if not (isinstance(value, str) and value == UNSAVED)}
    forms: dict[str, Any] = {"env": _environment, "eval_env": _environment, "wrappers": _wrappers}
    forms |= {"env_kwargs": _keywords, "eval_env_kwargs": _keywords}
    return {name: forms.get(name, _value)(value) for name, value in known.items()}


def changes(old: Mapping[str, Any], new: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of `names` that are known to differ between two results of `fingerprints`."""

    def differs(name: str) -> bool:
        if name.endswith("env") and old[name] and new[name]:  # an id cannot be compared with a function
            return any(old[name][form] != new[name][form] for form in old[name].keys() & new[name].keys())
        return bool(old[name] != new[name])

    return [name for name in names if name in old and name in new and differs(name)]


def _environment(env: Any) -> dict[str, Any] | None:
    if env is None:
        return None
    if isinstance(env, partial):
        return {"partial": [_value(env.args), _keywords(env.keywords)]}
    if isinstance(env, TensorTask):
        return {"task": [type(env).__name__, _value(vars(env))]}
    if isinstance(env, gym.Env) and isinstance(env.spec, gym.envs.registration.EnvSpec):  # EnvPool has its own kind
        layers = [[wrapper.name, _value(wrapper.kwargs)] for wrapper in env.spec.additional_wrappers]
        return {"spec": [env.spec.id, _keywords(env.spec.kwargs), env.spec.max_episode_steps, layers]}
    if isinstance(env, FunctionType) and env.__name__.isidentifier():
        return {"function": _name(env)}
    # An id may leave out its version. `different_tasks` compares what it stands for.
    return {"name": re.sub(r"-v\d+$", "", _name(env))} if isinstance(env, str | type) else {"object": True}


def _wrappers(wrappers: Any) -> list[Any]:
    tables = [wrapper if isinstance(wrapper, Mapping) else {wrapper: None} for wrapper in wrappers or ()]
    return [_wrapper(wrapper, kwargs or {}) for table in tables for wrapper, kwargs in table.items()]


def _wrapper(wrapper: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    if isinstance(wrapper, partial) and not wrapper.args:
        return _wrapper(wrapper.func, {**wrapper.keywords, **kwargs})
    return [_name(wrapper), _value(kwargs)]


def _keywords(kwargs: Mapping[str, Any] | None) -> Any:
    return _value({key: value for key, value in (kwargs or {}).items() if key != "render_mode"})


def _name(code: Any) -> str:
    """Without its module, which a script's class changes once it is imported."""
    name = code if isinstance(code, str) else getattr(code, "__name__", type(code).__name__)
    return re.split(r"[:.]", name)[-1].lower()


def _value(value: Any, depth: int = 0) -> Any:
    """Numbers and text as they are, arrays as a digest, and code and other objects by name."""
    inner = partial(_value, depth=depth + 1)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, PurePath | str):
        return str(value)
    if value is None or type(value) in (bool, int, float):
        return value if value == value else "nan"
    if depth > _MAX_DEPTH:
        return _name(type(value))
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if hasattr(value, "__array__") and not isinstance(value, type) and not (array := np.asarray(value)).dtype.hasobject:
        return f"{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    return [*map(inner, value)] if isinstance(value, list | tuple) else _name(value)
