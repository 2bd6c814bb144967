"""A tensor task as a batch of environments, on the model's device."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.base import Ending, Envs
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Tree, own_copy, tree_map
from lit_rl_datamodules.spaces.conversion import BadValue, as_array
from lit_rl_datamodules.spaces.masks import MASK_KEY
from lit_rl_datamodules.spaces.values import changed_fields, check_unchanged
from lit_rl_datamodules.support.arrays import Array, as_tensor, on_host, writable
from lit_rl_datamodules.support.packing import pack, unpack
from lit_rl_datamodules.tasks.base import Batch, TensorTask, check_outcome, choose, follow, moved, rows_of, seeded


class Stepped(NamedTuple):
    """What an action leads to. It may be given to `TensorEnvs.step` in that action's place."""

    state: Batch
    reward: Tensor
    terminated: Tensor
    seen: tuple[Tensor, ...]
    """In the order of `Envs.seen`."""
    changed: tuple[Tensor, ...]
    """See `changed_fields`."""


class Running(NamedTuple):
    """`N` episodes in progress."""

    instance: Batch
    state: Batch
    age: Tensor


class TensorEnvs(Envs):
    """A row gets a new instance within the step that ends its episode."""

    harmless = True

    def __init__(self, name: str, task: TensorTask, num_envs: int) -> None:
        super().__init__(name, num_envs, (task.observation_space, task.action_space))
        self.task, self.time_limit = task, task.max_steps
        self.mask_source = self._find_mask({}, has_method=False)
        self.has_info = type(task).info is not TensorTask.info
        self.changes = 0
        """How often `set_attr` or `call` may have changed the task."""
        self._baselines: dict[int, list[float] | None] = {}
        """The baseline's costs for each seed of an evaluation."""
        self._latest: tuple[int, Batch] = -1, {}
        """The latest evaluation's seed and instances, which the next will most likely need again."""

    def _reset(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        """The source of training instances."""
        if self.restarts:
            self.instance = self.draw(self.num_envs)
        else:
            if self._latest[0] != seed:
                self._latest = seed, seeded(self.task, range(seed, seed + self.num_envs))
            self.instance = moved(self._latest[1], self.device, self.dtype)
        self.states = self.task.reset(self.instance)
        self._ages = np.zeros(self.num_envs, np.int64)
        self._allocate(self.device)
        self._begin(self.instance, self.states)

    def draw(self, count: int, variants: Sequence[TensorTask] = ()) -> Batch:
        """New training instances. With `variants`, one of these generates them all."""
        task = variants[int(self.rng.integers(len(variants)))] if variants else self.task
        return moved(task.generate(count, self.rng), self.device, self.dtype)

    def replacements(self, count: int) -> Batch:
        """New training instances, for rows whose episodes end."""
        fresh = self.draw(count)
        if any(fresh[key].shape[1:] != part.shape[1:] for key, part in self.instance.items()):
            raise InputError(f"{self.name}'s instances have changed size during the run, which only POMO allows.")
        return fresh

    # Pure functions, which may be compiled

    def fields(self, instance: Batch, state: Batch) -> tuple[Tensor, ...]:
        """The values of `seen` for a state."""
        return self._observe(instance, state)[0]

    def _observe(self, instance: Batch, state: Batch) -> tuple[tuple[Tensor, ...], dict[int, tuple[Tensor, Tensor]]]:
        """The values of `seen`, and what `changed_fields` compares."""
        observation = self.task.observe(instance, state)
        parts, pairs = [], {}
        for field, (leaf, own) in enumerate(zip(self.leaves, self.seen, strict=False)):
            given = leaf.of(observation)
            if given.shape != own.shape:
                raise BadValue(f"{leaf.name} has shape {tuple(given.shape)}, not {tuple(own.shape)}")
            parts.append(given.to(own.dtype))
            if not (self.mask_source and leaf.path[0] == MASK_KEY):  # any number but 0 makes an action legal
                pairs[field] = given, parts[-1]
        if self.mask_source:
            self.masks.write(observation[MASK_KEY], flags := torch.empty_like(self.seen[-1]))
            parts.append(flags)
        return tuple(parts), pairs

    def advance(self, instance: Batch, state: Batch, action: Tree) -> Stepped:
        """Apply [N, ...] actions, without restarting the episodes that they end."""
        state, reward, terminated = self.task.step(instance, state, action)
        check_outcome(self.task, self.num_envs, reward, terminated)
        (seen, pairs), flags = self._observe(instance, state), terminated.bool()
        return Stepped(state, reward, flags, seen, changed_fields(pairs | {len(self.leaves): (terminated, flags)}))

    def restarted(self, before: Running, stepped: Stepped, spare: Batch) -> tuple[Tensor, Running]:
        """Which episodes a step has ended, and all rows after it. Those that ended begin their `spare` instance."""
        age = before.age + 1
        done = stepped.terminated | (age == (self.task.max_steps or -1))
        fresh = Running(spare, self.task.reset(spare), torch.zeros_like(age))
        return done, choose(done, fresh, Running(before.instance, stepped.state, age))

    # The episodes in progress

    def running(self) -> Running:
        """A copy of the episodes, for steps that are taken outside this object. `go_on_from` takes their result."""
        copies = tree_map(own_copy, (self.instance, self.states))
        return Running(copies[0], copies[1], torch.tensor(self._ages, device=self.device))

    def go_on_from(self, running: Running) -> None:
        self._ages = on_host(running.age, np.int64)
        self._take(running.instance, running.state)

    def _step(self, actions: Array | Stepped) -> tuple[NDArray[np.float64], list[Ending]]:
        if not isinstance(actions, Stepped):
            own = tree_map(lambda part: part.to(self.device, copy=True), as_tensor(actions))
            actions = self.advance(self.instance, self.states, own)
        task, (self.states, reward, flags, seen, changed) = self.task, actions
        check_unchanged(self.leaves, changed)
        self._ages += 1
        self._write(seen)
        terminated = on_host(flags, bool)
        done = terminated | (self._ages == task.max_steps)
        endings = self._endings(np.flatnonzero(done).tolist(), terminated) if done.any() else []
        if endings:
            self._restart(torch.from_numpy(done).to(self.device), len(endings))
            self._ages[done] = 0
        return on_host(reward, np.float64), endings

    def _endings(self, rows: list[int], terminated: NDArray[np.bool_]) -> list[Ending]:
        finals = [writable(tensor[rows]) for tensor in self.seen]
        info = self._infos(self.instance, self.states)
        if "cost" in info and not self.restarts and (baseline := self._baseline_costs()):
            ratios = [cost / other if other else np.nan for cost, other in zip(info["cost"], baseline, strict=True)]
            info |= {"baseline_cost": baseline, "cost_ratio": ratios}
        return [
            Ending(row, bool(terminated[row]), [part[at, ...] for part in finals], {k: info[k][row] for k in info})
            for at, row in enumerate(rows)
        ]

    def last_infos(self, ended: Tree, done: Tensor) -> dict[str, list[float]]:
        """The `info` of each of the [T, N] instances and states in `ended` that is `done`."""
        return self._infos(*tree_map(itemgetter(done), ended)) if ended and done.any() else {}

    def _infos(self, instance: Batch, state: Batch) -> dict[str, list[float]]:
        rows, info = rows_of(instance), self.task.info(instance, state)
        columns = {key: as_array(values, f"info[{key!r}]").astype(np.float64) for key, values in info.items()}
        if wrong := next((key for key, values in columns.items() if values.size not in (1, rows)), None):
            raise InputError(f"{self.name}.info(): {wrong!r} has shape {columns[wrong].shape}. It needs ({rows},).")
        return {key: np.resize(values, rows).tolist() for key, values in columns.items()}

    def _baseline_costs(self) -> list[float] | None:
        if (seed := self._latest[0]) not in self._baselines:
            rule = self.task.baseline(self.instance)
            self._baselines[seed] = rule and follow(self.task, self.instance, rule).info["cost"].tolist()
        return self._baselines[seed]

    def _restart(self, done: Tensor, count: int) -> None:
        if self.restarts:  # otherwise the row is idle from here on, and an evaluation keeps its instances
            fresh = self.replacements(count)
            self.instance = tree_map(lambda old, new: old.index_put((done,), new), self.instance, fresh)
        self._begin(self.instance, choose(done, self.task.reset(self.instance), self.states))

    def _begin(self, instance: Batch, state: Batch) -> None:
        """Go on from a state in which some episodes have just started."""
        try:
            check_unchanged(self.leaves, changed_fields(self._take(instance, state)))
        except BadValue as error:
            raise error.at(error.row, reset=True) from None

    def _take(self, instance: Batch, state: Batch) -> dict[int, tuple[Tensor, Tensor]]:
        # Compiled code is specialised on strides and on which inputs are the same tensor. Contiguous copies let one
        # graph serve every step, also in a resumed run.
        self.instance, self.states = tree_map(own_copy, (instance, state))
        seen, pairs = self._observe(instance, state)
        self._write(seen)
        return pairs

    def _write(self, fields: Sequence[Tensor]) -> None:
        for tensor, field in zip(self.seen, fields, strict=True):
            tensor.copy_(field)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self.changes += 1
        return [getattr(self.task, name)(*args, **kwargs)] * self.num_envs

    def call_first(self, name: str, *args: Any) -> Any:
        return getattr(self.task, name)(*args)

    def has(self, name: str) -> bool:
        return hasattr(self.task, name)

    def get_attr(self, name: str) -> list[Any]:
        return [getattr(self.task, name)] * self.num_envs

    def set_attr(self, name: str, value: Any) -> None:
        before = getattr(self.task, name)  # a misspelt name must not pass
        self.changes += not (isinstance(value, float | int | str) and type(before) is type(value) and before == value)
        setattr(self.task, name, value)

    def state(self) -> list[Any]:
        episodes = pack((self.instance, self.states, self._ages, self.rng))
        return [{"own": {"layers": []}, "episode": episodes, "changes": self.changes}]

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        self.changes = states[0].get("changes", 0)
        if episodes:
            instance, state, self._ages, self.rng = unpack(states[0]["episode"])
            instance = self.task.migrate(instance)
            if instance.keys() != self.instance.keys():
                raise NotRestored("the task's instances now have other fields")
            self.instance, self.states = (moved(batch, self.device, self.dtype) for batch in (instance, state))
        return {}
