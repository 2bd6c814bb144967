"""From each form of `env` to a batch of running environments."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
import psutil
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl_datamodules.adapters.agents.library import has_agents, is_in_turns
from lit_rl_datamodules.adapters.agents.parallel import ParallelEnvs
from lit_rl_datamodules.adapters.agents.turns import TurnEnvs
from lit_rl_datamodules.adapters.base import Envs
from lit_rl_datamodules.adapters.layers import seeded_construction
from lit_rl_datamodules.adapters.local import LocalEnvs
from lit_rl_datamodules.adapters.lookup import display_name, find_env, identity_of, task_class, wrapper_pairs
from lit_rl_datamodules.adapters.sharing import SharedEnvs, can_lend
from lit_rl_datamodules.adapters.tensor import TensorEnvs
from lit_rl_datamodules.adapters.vector import VectorEnvs
from lit_rl_datamodules.adapters.workers import WorkerEnvs
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.support.extras import advice
from lit_rl_datamodules.support.memory import check_fits
from lit_rl_datamodules.support.names import import_named
from lit_rl_datamodules.tasks.base import TensorTask
from lit_rl_datamodules.tasks.gymnasium_env import TaskEnv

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
        self._source = find_env(env) if isinstance(env, str) else env
        self._kwargs = dict(kwargs or {})
        self._wrappers = [(import_named("wrappers", w, gym.wrappers), kw) for w, kw in wrapper_pairs(wrappers)]
        self._evaluates, self._count_argument = evaluates, "eval_num_envs" if evaluates else "num_envs"
        self.recalled: Callable[[], Mapping[str, Any]] = dict
        """Gives the `TensorTask.notes` from training, which each new tensor task is asked to `recall`."""
        self.with_state = True
        """Whether several agents' rows also show their environment's `state()`."""
        self.ready = isinstance(env, gym.Env | VectorEnv) or has_agents(env)
        """Whether the user gave an environment that already exists, which is neither copied nor closed."""
        if isinstance(env, TensorTask):  # it has no state, so copies can serve training and evaluation
            self._source = partial(copy.deepcopy, env)
        if kwargs and (self.ready or isinstance(env, TensorTask)):
            raise InputError("`env_kwargs` cannot apply to an environment that already exists.")
        if not (self.ready or callable(self._source) or isinstance(self._source, EnvSpec)):
            raise _not_gymnasium(self._source)
        self.name = display_name(env)
        self.identity = identity_of(self._source)
        """The id or class of the environment, where that is known without making one."""

    def open(
        self, num_envs: int, num_workers: int | None, tensor_rows: int | None = None, seed: int = 0, cores: int = 1
    ) -> Envs:
        """Make `num_envs` environments. A ready one, or a vector from a callable, keeps its own number.

        A tensor task without wrappers or workers runs as one batch, of `tensor_rows` if that is given. The seed
        `seed + row` decides what each constructor draws. Without workers, Gymnasium's own may use several `cores`.
        """
        if num_workers and self.ready:
            raise InputError("`num_workers` needs an id, class or callable from which workers can make copies.")
        if num_workers:
            make = partial(self._open_in_worker, seed, num_envs)
            return WorkerEnvs(self.name, make, num_envs, min(num_workers, num_envs))
        with isolate_rng(include_cuda=False):
            first = self.make(num_envs, seed)
            if type(first) is not TaskEnv or self.ready:
                return self.adapt(first, num_envs, seed, cores=cores)
        envs = TensorEnvs(self.name, first.task, tensor_rows or num_envs)
        # A step holds several copies of the observations, at four bytes a number or more.
        self._check_fits(envs.num_envs, 16 * sum(math.prod(leaf.shape) for leaf in envs.leaves))
        return envs

    def adapt(self, first: Any, num_envs: int, seed: int = 0, total: int = 0, cores: int = 1) -> Envs:
        """What `make` returned as a batch, with more copies if it is a single one. Workers make `total` in all."""
        with ExitStack() as on_error:
            if not self.ready:
                on_error.callback(first.close)
            if isinstance(first, VectorEnv) and type(first) is not SyncVectorEnv:
                envs: Envs = VectorEnvs(self.name, first, owned=not self.ready)
            else:
                # Stepping the members of a `SyncVectorEnv` is faster than stepping it.
                members = first.envs if isinstance(first, SyncVectorEnv) else [first]
                if not (self.ready or isinstance(first, SyncVectorEnv)):
                    members.extend(self._copies(num_envs, seed, total or num_envs, on_error))
                if len({id(env.unwrapped) for env in members}) < len(members):
                    raise _given_twice(self.name)
                if has_agents(first):
                    kind = TurnEnvs if is_in_turns(first) else ParallelEnvs
                    envs = kind(self.name, members, not self.ready, self.with_state)
                elif cores > 1 and self._is_private() and can_lend(members[0]):
                    envs = SharedEnvs(self.name, members, cores)
                else:
                    envs = LocalEnvs(self.name, members, owned=not self.ready)
            on_error.pop_all()
        if envs.normalizer:
            envs.close()
            raise InputError(
                f"{self.name} is wrapped in {envs.normalizer}, whose statistics would differ in training, validation "
                "and `predict`. Leave it out, and set the model's `normalize_observations=True`."
            )
        return envs

    def _is_private(self) -> bool:
        """Whether no function of a user's gets to see the environments that are made, and could keep or change one."""
        by_name = isinstance(self._source, EnvSpec) and str(self._source.entry_point).startswith("gymnasium.envs.")
        return by_name and all(isinstance(wrapper, type) for wrapper, _ in self._wrappers)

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

    def _open_in_worker(self, seed: int, total: int, rows: range) -> LocalEnvs:
        first = self.make(len(rows), seed + rows.start)
        if has_agents(first) and is_in_turns(first):
            first.close()
            raise InputError(
                f"{self.name} is played in turns, against policies in this process. Leave `num_workers` out."
            )
        if isinstance(first, VectorEnv) and (type(first) is not SyncVectorEnv or first.num_envs != len(rows)):
            first.close()
            raise InputError(f"{self.name} is already a vector environment. Leave `num_workers` out.")
        return cast(LocalEnvs, self.adapt(first, len(rows), seed + rows.start, total))

    def task_notes(self) -> dict[str, Any]:
        """The `notes` of a tensor task. Nothing is made for this unless the source is known to be one with notes."""
        cls = task_class(self._source)
        if cls is None or cls.notes is TensorTask.notes:
            return {}
        bare = EnvFactory(self._source, self._kwargs, [])
        bare.recalled = self.recalled
        with isolate_rng(include_cuda=False), bare.make(1, 0) as env:
            return dict(env.unwrapped.task.notes())

    def task_with(self, keywords: Mapping[str, Any]) -> TensorTask:
        """A tensor task that has these constructor keywords in place of its own."""
        with isolate_rng(include_cuda=False), self.make(1, 0, **keywords) as env:
            task: TensorTask = env.unwrapped.task
            return task

    def make(self, num_envs: int, seed: int, /, **overrides: Any) -> Any:
        """One wrapped environment, or a vector of `num_envs` if the source makes only vectors.

        `seed` decides what the constructors draw. It seeds the global generators, so isolate them.
        """
        try:
            with seeded_construction(seed):
                env = self._source if self.ready else self._construct(num_envs, self._kwargs | overrides)
                _play_held_out(env, self._evaluates)
                for wrapper, kwargs in self._wrappers:
                    env = wrapper(env, **kwargs)
        except (gym.error.Error, TypeError) as error:
            if isinstance(error, TypeError) and "argument" not in str(error):
                raise
            raise InputError(f"{self.name} cannot be made: {error} {advice(error)}".rstrip()) from error
        if not (isinstance(env, gym.Env | VectorEnv) or has_agents(env)):
            raise _not_gymnasium(env)
        return env

    def _construct(self, num_envs: int, keywords: dict[str, Any]) -> Any:
        """A new environment without the wrappers."""
        source: Any = self._source
        if not isinstance(source, EnvSpec):
            env = source(**keywords)
        elif source.entry_point is None:
            env = gym.make_vec(source, num_envs, **keywords)
        else:
            # The collector checks every step and always resets first, so Gymnasium's checks would only cost time.
            env = gym.make(replace(source, order_enforce=False, disable_env_checker=True), **keywords)
        env = TaskEnv(env) if isinstance(env, TensorTask) else env
        if isinstance(inner := getattr(env, "unwrapped", None), TaskEnv) and (notes := self.recalled()):
            inner.task.recall(dict(notes))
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


def _not_gymnasium(env: Any) -> InputError:
    if hasattr(env, "env_method"):
        return InputError(
            f"{type(env).__name__} is a Stable-Baselines3 `VecEnv`. Give the id or class of one Gymnasium environment "
            "with `num_envs`, or a Gymnasium vector environment."
        )
    return InputError(
        f"{env!r} is not a Gymnasium environment, nor a PettingZoo one. Subclass `gymnasium.Env` (not the old "
        "`gym.Env`), with `reset` returning `(observation, info)` and `step` returning five values."
    )


def _given_twice(name: str) -> InputError:
    return InputError(
        f"The same {name} object was given twice, so its episodes would be mixed up. A factory must make a "
        "new environment on each call, and `eval_env` must be an object of its own. To validate in the training "
        "environment, set `eval_num_envs=0`."
    )
