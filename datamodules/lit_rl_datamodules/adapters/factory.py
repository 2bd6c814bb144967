"""From each form of `env` to a batch of running environments."""

import copy
import difflib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
import psutil
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl_datamodules.adapters.base import Envs
from lit_rl_datamodules.adapters.layers import observation_normalizer, seeded_construction
from lit_rl_datamodules.adapters.local import LocalEnvs
from lit_rl_datamodules.adapters.restoring import is_harmless
from lit_rl_datamodules.adapters.tensor import TensorEnvs
from lit_rl_datamodules.adapters.vector import VectorEnvs
from lit_rl_datamodules.adapters.workers import WorkerEnvs
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.support.extras import advice
from lit_rl_datamodules.support.memory import check_fits
from lit_rl_datamodules.support.names import find_imported, import_named, load_plugins, name_of
from lit_rl_datamodules.tasks.base import TensorTask
from lit_rl_datamodules.tasks.gymnasium_env import TaskEnv
from lit_rl_datamodules.tasks.notes import notes_of, recall

if TYPE_CHECKING:
    EnvLike = str | Callable[..., Any] | gym.Env[Any, Any] | VectorEnv[Any, Any, Any] | TensorTask
else:  # the command line's --help would list every subclass of those classes
    EnvLike = str | Callable[..., Any]
WrapperLike = str | dict[Any, Any] | Callable[..., Any]

MAX_COPIES = 65_536
"""The most copies of an environment that is stepped on its own. More would take minutes to make."""
_MEASURABLE_BYTES = 50e6
"""Once copies have taken this much memory, they show what the rest will take."""


class EnvFactory:
    """Makes one task's environments.

    Args:
        env: An id, `module:Id`, `module:Class`, a callable, or a ready environment or vector environment.
        kwargs: Keywords for its constructor.
        wrappers: Each a callable, the name of one, or `{either: keywords}`; innermost first.
        evaluates: Whether they are for evaluation, which plays a task's held-out data.
    """

    def __init__(
        self, env: EnvLike, kwargs: Mapping[str, Any] | None, wrappers: Sequence[WrapperLike], evaluates: bool = False
    ) -> None:
        self._source = _find(env) if isinstance(env, str) else env
        self._kwargs = dict(kwargs or {})
        self._wrappers = [(import_named("wrappers", w, gym.wrappers), kw) for w, kw in wrapper_pairs(wrappers)]
        self._evaluates, self._count_argument = evaluates, "eval_num_envs" if evaluates else "num_envs"
        self.recalled: Callable[[], Mapping[str, Any]] = dict
        """Gives the `TensorTask.notes` from training, which each new tensor task is asked to `recall`."""
        self.ready = isinstance(env, gym.Env | VectorEnv)
        """Whether the user gave an environment that already exists, which is neither copied nor closed."""
        if isinstance(env, TensorTask):  # it has no state, so copies can serve training and evaluation
            self._source = partial(copy.deepcopy, env)
        if kwargs and (self.ready or isinstance(env, TensorTask)):
            raise InputError("`env_kwargs` cannot apply to an environment that already exists.")
        if not (self.ready or callable(self._source) or isinstance(self._source, EnvSpec)):
            raise _not_gymnasium(self._source)
        self.name = env if isinstance(env, str) else _name(env)
        self.identity = _identity(self._source)
        """The id or class of the environment, where that is known without making one."""

    def open(self, num_envs: int, num_workers: int, tensor_rows: int | None = None, seed: int = 0) -> Envs:
        """Make `num_envs` environments. A ready one, or a vector from a callable, keeps its own number.

        A tensor task without wrappers or workers runs as one batch, of `tensor_rows` if that is given. The seed
        `seed + row` decides what each constructor draws.
        """
        if num_workers and self.ready:
            raise InputError("`num_workers` needs an id, class or callable from which workers can make copies.")
        if num_workers:
            return WorkerEnvs(
                self.name, partial(self._open_in_worker, seed, num_envs), num_envs, min(num_workers, num_envs)
            )
        with isolate_rng(include_cuda=False):
            return self._batch(self.make(num_envs, seed), num_envs, tensor_rows, seed)

    def open_if_harmless(self, num_envs: int, num_workers: int, tensor_rows: int, seed: int) -> Envs:
        """As `open`, but with a single copy unless any number can run side by side, as `is_harmless` decides."""
        if num_workers:
            envs = self.open(1, num_workers, seed=seed)
            if not envs.harmless or num_envs == 1:
                return envs
            envs.close()
            return self.open(num_envs, num_workers, seed=seed)
        with isolate_rng(include_cuda=False):
            first = self.make(1, seed)
            copies = num_envs if not isinstance(first, VectorEnv) and is_harmless(first) else 1
            return self._batch(first, copies, tensor_rows, seed)

    def _batch(self, first: Any, num_envs: int, tensor_rows: int | None, seed: int) -> Envs:
        if type(first) is not TaskEnv or self.ready:
            return self.adapt(first, num_envs, seed)
        envs = TensorEnvs(self.name, first.task, tensor_rows or num_envs)
        # A step holds several copies of the observations, at four bytes a number or more.
        self._check_fits(envs.num_envs, 16 * sum(math.prod(leaf.shape) for leaf in envs.leaves))
        return envs

    def adapt(self, first: Any, num_envs: int, seed: int = 0, total: int = 0) -> Envs:
        """What `make` returned as a batch, with more copies if it is a single one. Workers make `total` in all."""
        with ExitStack() as on_error:
            if not self.ready:
                on_error.callback(first.close)
            envs: Envs
            if type(first) is SyncVectorEnv:
                envs = self._local(first.envs)  # stepping its members is faster
            elif isinstance(first, VectorEnv):
                envs = vector = VectorEnvs(self.name, first, owned=not self.ready)
                on_error.callback(vector.close)
                self._check_normalizers([observation_normalizer(first), *vector.member_normalizers])
            else:
                copies = [] if self.ready else self._copies(num_envs, seed, total or num_envs, on_error)
                envs = self._local([first, *copies])
            on_error.pop_all()
        return envs

    def _copies(self, num_envs: int, seed: int, total: int, on_error: ExitStack) -> Iterator[gym.Env[Any, Any]]:
        """The copies after the first. It stops as soon as they show that `total` of them would not fit in memory."""
        if total > MAX_COPIES:
            raise InputError(
                f"`{self._count_argument}` is {total:,}, but {self.name} is stepped one copy at a time, which allows "
                f"{MAX_COPIES:,}. More need a tensor task or a vector environment."
            )
        memory = psutil.Process().memory_info
        before = memory().rss
        for row in range(1, num_envs):
            on_error.callback((env := self.make(1, seed + row)).close)
            yield env
            if (row.bit_count() == 1 or row % 1024 == 0) and (taken := memory().rss - before) > _MEASURABLE_BYTES:
                self._check_fits(total, taken / row)

    def _check_fits(self, num_envs: int, each: float) -> None:
        check_fits(num_envs * each, f"{num_envs:,} copies of {self.name}", f"Lower `{self._count_argument}`")

    def _check_normalizers(self, names: Iterable[str | None]) -> None:
        if name := next(filter(None, names), None):
            raise InputError(
                f"{self.name} is wrapped in {name}, whose statistics would differ in training, validation and "
                "`predict`. Leave it out, and set the model's `normalize_observations=True`."
            )

    def _local(self, envs: Sequence[gym.Env[Any, Any]]) -> LocalEnvs:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise _given_twice(self.name)
        self._check_normalizers(map(observation_normalizer, envs))
        return LocalEnvs(self.name, envs, owned=not self.ready)

    def _open_in_worker(self, seed: int, total: int, rows: range) -> LocalEnvs:
        first = self.make(len(rows), seed + rows.start)
        if isinstance(first, VectorEnv) and (type(first) is not SyncVectorEnv or first.num_envs != len(rows)):
            first.close()
            raise InputError(f"{self.name} is already a vector environment. Leave `num_workers` at 0.")
        return cast(LocalEnvs, self.adapt(first, len(rows), seed + rows.start, total))

    def task_notes(self) -> dict[str, Any]:
        """The `notes` of a tensor task."""
        bare = EnvFactory(self._source, self._kwargs, [])
        bare.recalled = self.recalled
        with isolate_rng(include_cuda=False):
            return notes_of(self._source, partial(bare.make, 1, 0))

    def make(self, num_envs: int, seed: int, /, **overrides: Any) -> Any:
        """One wrapped environment, or a vector of `num_envs` if the source makes only vectors.

        `seed` decides what the constructors draw. It seeds the global generators, so isolate them.
        """
        with seeded_construction(seed):
            return self._construct(num_envs, self._kwargs | overrides)

    def _construct(self, num_envs: int, keywords: dict[str, Any]) -> Any:
        source: Any = self._source
        try:
            if self.ready:
                env = source
            elif not isinstance(source, EnvSpec):
                env = source(**keywords)
            elif source.entry_point is None:
                env = gym.make_vec(source, num_envs, **keywords)
            else:
                # The collector checks every step and always resets first, so Gymnasium's checks would only cost time.
                env = gym.make(replace(source, order_enforce=False, disable_env_checker=True), **keywords)
            env = TaskEnv(env) if isinstance(env, TensorTask) else env
            if not self.ready:
                recall(env, self.recalled)
            _play_held_out(env, self._evaluates)
            for wrapper, kwargs in self._wrappers:
                env = wrapper(env, **kwargs)
        except (gym.error.Error, TypeError) as error:
            if isinstance(error, TypeError) and "argument" not in str(error):
                raise
            raise InputError(f"{self.name} cannot be made: {error} {advice(error)}".rstrip()) from error
        if not isinstance(env, gym.Env | VectorEnv):
            raise _not_gymnasium(env)
        return env


def _play_held_out(env: Any, held_out: bool) -> None:
    """Switch every tensor task inside to its held-out data, or back."""
    inner, method = getattr(env, "unwrapped", None), TaskEnv.play_held_out.__name__
    if isinstance(inner, AsyncVectorEnv):
        if all(are_tasks := inner.call("has_wrapper_attr", method)):
            inner.call(method, held_out)
        elif held_out and any(are_tasks):
            raise InputError("An `AsyncVectorEnv` to evaluate on cannot mix tensor tasks with other environments.")
    for member in inner.envs if isinstance(inner, SyncVectorEnv) else [inner]:
        if isinstance(task_env := getattr(member, "unwrapped", None), TaskEnv):
            task_env.play_held_out(held_out)


def check_separate(training: Envs, evaluation: Envs) -> None:
    """Refuse an environment that evaluation would reset in the middle of a training episode."""

    def objects(envs: Envs) -> set[int]:
        inside = getattr(envs, "envs", None) or [getattr(envs, "env", envs)]
        return {id(getattr(env, "unwrapped", env)) for env in inside}

    if objects(training) & objects(evaluation):
        raise _given_twice(training.name)


def different_tasks(first: str | None, second: str | None) -> bool:
    """Whether two identities are known to differ. A script's class gets another module once it is imported."""
    if first is None or second is None:
        return False
    if first.startswith("__main__:") or second.startswith("__main__:"):
        return first.rpartition(":")[2] != second.rpartition(":")[2]
    return first != second


def known_env(name: object) -> str | type | None:
    """The registered id or imported class that a checkpoint's `name` stands for. It imports only plugins."""
    if not isinstance(name, str):
        return None
    load_plugins()
    module, _, env_id = name.rpartition(":")
    # A user's `envs:Pendulum` must not pass for Gymnasium's Pendulum-v1.
    registered = module in sys.modules and env_id in gym.registry if module else _spec(env_id)
    classes = (find_imported(name, base) for base in (gym.Env, VectorEnv, TensorTask))
    return next(filter(None, classes), env_id if registered else None)


def known_wrappers(wrappers: Any) -> bool:
    """Whether a checkpoint's `wrappers` name only imported wrapper classes."""
    return isinstance(wrappers, list | tuple) and all(
        find_imported(name, gym.Wrapper, gym.wrappers) or find_imported(name, VectorWrapper)
        for name, _ in wrapper_pairs(wrappers)
    )


def wrapper_pairs(wrappers: Iterable[Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Each entry of the argument `wrappers` as the wrapper, or its name, and its keywords."""
    if isinstance(wrappers, str | Mapping) or not isinstance(wrappers, Iterable):
        raise InputError(f"`wrappers` must be a list, not {wrappers!r}.")
    tables = [wrapper if isinstance(wrapper, Mapping) else {wrapper: None} for wrapper in wrappers]
    if wrong := [table for table in tables if not all(isinstance(each, Mapping | None) for each in table.values())]:
        raise InputError(f"An entry of `wrappers` takes a dict of keywords, unlike {wrong[0]!r}.")
    return [(wrapper, dict(kwargs or {})) for table in tables for wrapper, kwargs in table.items()]


def _spec(env_id: str) -> EnvSpec | None:
    """The spec of an id, or of its newest version if it gives none."""
    versions = [spec for key, spec in gym.registry.items() if env_id in (key, key.rpartition("-v")[0])]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def _find(name: str) -> Any:
    """The spec, class or function that a user's name for an environment stands for."""
    load_plugins()
    module, _, last = name.rpartition(":")
    # Importing the module registers its ids. Anything else in it is a class or a function.
    if module and (hasattr(import_named("env", f"{module}:"), last) or not _spec(last)):
        return import_named("env", name)
    if spec := _spec(last):
        return spec
    close = difflib.get_close_matches(name, gym.registry, n=3)
    hint = f"Did you mean {' or '.join(close)}?" if close else "Name a class as `module:Class`."
    raise InputError(f"No environment is registered as {name!r}. {hint}")


def _identity(source: Any) -> str | None:
    if isinstance(source, gym.Env | VectorEnv):
        source = getattr(source, "spec", None)
    return source.id if isinstance(source, EnvSpec) else name_of(source) if isinstance(source, type) else None


def _name(env: Any) -> str:
    if isinstance(env, TensorTask):
        return type(env).__name__
    if isinstance(env, gym.Env | VectorEnv):
        return _identity(env) or type(env.unwrapped).__name__
    return str(getattr(getattr(env, "func", env), "__name__", env))


def _not_gymnasium(env: Any) -> InputError:
    if hasattr(env, "env_method"):
        return InputError(
            f"{type(env).__name__} is a Stable-Baselines3 `VecEnv`. Give the id or class of one Gymnasium environment "
            "with `num_envs`, or a Gymnasium vector environment."
        )
    return InputError(
        f"{env!r} is not a Gymnasium environment. Subclass `gymnasium.Env` (not the old `gym.Env`), with "
        "`reset` returning `(observation, info)` and `step` returning five values."
    )


def _given_twice(name: str) -> InputError:
    return InputError(
        f"The same {name} object was given twice, so its episodes would be mixed up. A factory must make a "
        "new environment on each call, and `eval_env` must be an object of its own. To validate in the training "
        "environment, set `eval_num_envs=0`."
    )
