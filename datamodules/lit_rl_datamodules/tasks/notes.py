"""What a tensor task knows of its training files, for copies of it that are given other files."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gymnasium.envs.registration import EnvSpec

from lit_rl_datamodules.tasks.base import TensorTask
from lit_rl_datamodules.tasks.gymnasium_env import TaskEnv


def notes_of(source: Any, make: Callable[[], Any]) -> dict[str, Any]:
    """The notes of the task that `make` returns. Nothing is made unless `source` is known to be one with notes."""
    cls = _named_by(source)
    if not (isinstance(cls, type) and issubclass(cls, TensorTask)) or cls.notes is TensorTask.notes:
        return {}
    with make() as env:
        notes: dict[str, Any] = env.unwrapped.task.notes()
    return notes


def recall(env: Any, notes: Callable[[], Mapping[str, Any]]) -> None:
    """Give the task inside an environment the notes, if there are both."""
    if isinstance(inner := getattr(env, "unwrapped", None), TaskEnv) and (found := notes()):
        inner.task.recall(dict(found))


def _named_by(source: Any) -> Any:
    """The class behind an id of `register_task`, a task to copy, or a class with some of its keywords."""
    source = source.entry_point if isinstance(source, EnvSpec) else source
    if not isinstance(source, partial):
        return source
    if getattr(source.func, "__module__", None) == TaskEnv.__module__:
        return pkgutil.resolve_name(task) if isinstance(task := source.args[0], str) else task
    return next((type(each) for each in source.args if isinstance(each, TensorTask)), source.func)
