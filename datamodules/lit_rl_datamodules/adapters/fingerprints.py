"""Whether two datamodules describe the same task, also where their arguments are not plain data."""

import hashlib
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any
from zipfile import BadZipFile, ZipFile

import gymnasium as gym
import numpy as np
import torch

from lit_rl_datamodules.adapters.lookup import wrapper_pairs
from lit_rl_datamodules.support.plain import UNSAVED
from lit_rl_datamodules.tasks.base import TensorTask

TRAINING = ("env", "env_kwargs", "wrappers", "train_wrappers", "demonstrations")
"""The datamodule's arguments that say what is learned."""
EVALUATION = ("eval_env", "eval_env_kwargs", "eval_max_steps", "eval_deterministic", "eval_opponent")
"""The further arguments on which the meaning of a validation score depends."""

LATER = {"train_wrappers": [], "eval_deterministic": True, "eval_opponent": None, "demonstrations": None}
"""How lit_rl 0.1.0 behaved, in terms of the arguments that its checkpoints lack."""

PYTHON = "python"
"""The entry with the version of Python, on which the fingerprint of a lambda depends."""

_MAX_DEPTH = 8

type Table = Mapping[str, Any]


def fingerprints(arguments: Table) -> dict[str, Any]:
    """Plain data for each of a datamodule's arguments that make up the task. Equal spellings give equal data."""
    found = {name: arguments.get(name, LATER.get(name)) for name in (*TRAINING, *EVALUATION)}
    # An argument that a checkpoint could not save stays unknown.
    known = {name: value for name, value in found.items() if not (isinstance(value, str) and value == UNSAVED)}
    forms: dict[str, Any] = {
        "env": _environment,
        "eval_env": _environment,
        "wrappers": _wrappers,
        "train_wrappers": _wrappers,
    }
    forms |= {"env_kwargs": _keywords, "eval_env_kwargs": _keywords}
    made = {name: forms.get(name, _value)(value) for name, value in known.items()} | {PYTHON: [*sys.version_info[:2]]}
    return with_recording(made, found["demonstrations"])


def with_recording(others: Table, source: Any) -> dict[str, Any]:
    """A file of `demonstrations` is known by its arrays' checksums, so it may move but not change."""
    if source and not str(source).startswith("minari:"):
        with suppress(OSError, BadZipFile), ZipFile(str(source)) as file:
            return {**others, "demonstrations": {member.filename: member.CRC for member in file.infolist()}}
        return {name: value for name, value in others.items() if name != "demonstrations"}
    return dict(others)


def compare_tasks(saved: Table, saved_arguments: Table, now: Table) -> tuple[list[str], list[str]]:
    """`EnvDataModule.changes`, from the `description` and the arguments of the saved one and that of the present."""
    old, new = saved.get("fingerprints", {}), now["fingerprints"]
    if old.get(PYTHON) != new[PYTHON]:  # a function's fingerprint depends on the version
        old = fingerprints(saved_arguments) | {name: old[name] for name in old.keys() & {"demonstrations"}}
    old = {name: value for name, value in LATER.items() if name not in saved_arguments} | old
    training = changes(old, new, TRAINING)
    if "env" not in training and different_tasks(saved.get("task"), now["task"]):
        training.insert(0, "env")
    return training, changes(old, new, EVALUATION)


def changes(old: Table, new: Table, names: Iterable[str]) -> list[str]:
    """Those of `names` that are known to differ between two results of `fingerprints`."""

    def differs(name: str) -> bool:
        if name.endswith("env") and old[name] and new[name]:  # an id cannot be compared with a function
            return any(old[name][form] != new[name][form] for form in old[name].keys() & new[name].keys())
        return bool(old[name] != new[name])

    return [name for name in names if name in old and name in new and differs(name)]


def different_tasks(first: str | None, second: str | None) -> bool:
    """Whether two identities are known to differ. A script's class gets another module once it is imported."""
    if first is None or second is None:
        return False
    if first.startswith("__main__:") or second.startswith("__main__:"):
        return first.rpartition(":")[2] != second.rpartition(":")[2]
    return first != second


def _environment(env: Any) -> dict[str, Any] | None:
    if env is None:
        return None
    if isinstance(env, partial):
        return {"partial": [_value(env.args), _keywords(env.keywords)], "partial of": _name(env.func)}
    if isinstance(env, TensorTask):
        return {"task": [type(env).__name__, _value(vars(env))]}
    # EnvPool's environments have a `spec` of another type.
    if isinstance(env, gym.Env) and isinstance(env.spec, gym.envs.registration.EnvSpec):
        layers = [[wrapper.name, _value(wrapper.kwargs)] for wrapper in env.spec.additional_wrappers]
        return {"spec": [env.spec.id, _keywords(env.spec.kwargs), env.spec.max_episode_steps, layers]}
    if isinstance(env, FunctionType):
        return {"function": _code(env)}
    if isinstance(env, gym.Env):
        return {"class": _name(type(env.unwrapped))}
    # An id may leave out its version. `different_tasks` compares what it stands for.
    return {"name": re.sub(r"-v\d+$", "", _name(env))} if isinstance(env, str | type) else {"object": True}


def _wrappers(wrappers: Any) -> list[Any]:
    return [_wrapper(wrapper, kwargs) for wrapper, kwargs in wrapper_pairs(wrappers or ())]


def _wrapper(wrapper: Any, kwargs: Table) -> list[Any]:
    if isinstance(wrapper, partial) and not wrapper.args:
        return _wrapper(wrapper.func, {**wrapper.keywords, **kwargs})
    return [_code(wrapper), _value(kwargs)]


def _keywords(kwargs: Table | None) -> Any:
    return _value({key: value for key, value in (kwargs or {}).items() if key != "render_mode"})


def _name(code: Any) -> str:
    """The name of some code without its module, because a script's class gets another once it is imported."""
    name = code if isinstance(code, str) else getattr(code, "__name__", type(code).__name__)
    return re.split(r"[:.]", name)[-1].lower()


def _code(code: Any) -> str:
    """The name of some code, with a digest of the plain values that it closes over and of a lambda's body."""
    if not isinstance(code, FunctionType):
        return _name(code)
    parts: list[Any] = []
    for cell in code.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            parts += [cell.cell_contents] if type(cell.cell_contents) in (bool, int, float, str) else []
    if code.__name__ == "<lambda>":
        body = code.__code__
        constants = [constant for constant in body.co_consts if not isinstance(constant, CodeType)]
        parts += [body.co_code, body.co_names, _value([constants, code.__defaults__], _MAX_DEPTH - 2)]
    return f"{_name(code)} {_digest(repr(parts).encode())}" if parts else _name(code)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _value(value: Any, depth: int = 0) -> Any:
    """Numbers and text as they are, arrays as a digest, code as `_code` has it, and other objects by their class."""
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
        return f"{array.shape} {_digest(array.tobytes())}"
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    return [*map(inner, value)] if isinstance(value, list | tuple) else _code(value)
