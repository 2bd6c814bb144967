"""A tensor task as a batch of environments, on the model's device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lit_rl_datamodules.adapters.base import Array, Ending, Envs, as_tensor, on_host, writable
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.masks import MASK_KEY
from lit_rl_datamodules.packing import pack, unpack
from lit_rl_datamodules.spaces import tree_map
from lit_rl_datamodules.tasks import Batch, TensorTask, choose, follow, moved, seeded


class TensorEnvs(Envs):
    """A row gets a new instance within the step that ends its episode."""

    def __init__(self, name: str, task: TensorTask, num_envs: int) -> None:
        super().__init__(name, num_envs, task.observation_space, task.action_space)
        self.task, self.time_limit = task, task.max_steps
        self.mask_source = self._find_mask({}, has_method=False)
        self._baselines: dict[int, list[float] | None] = {}
        """The baseline's costs for each seed of an evaluation."""
        self._latest: tuple[int | None, Batch] = None, {}
        """The latest evaluation's seed and instances, which the next will most likely need again."""

    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        self.rng = np.random.default_rng(seed)
        """The source of training instances."""
        self._seed = None if only is None else seed
        if only is None:
            self._instance = self.draw(self.num_envs)
        else:
            if self._latest[0] != seed:
                self._latest = seed, seeded(self.task, range(seed, seed + self.num_envs))
            self._instance = moved(self._latest[1], self.device, self.dtype)
        self._state = self.task.reset(self._instance)
        self._ages = np.zeros(self.num_envs, np.int64)
        observation = self.task.observe(self._instance, self._state)
        self._check_reset((observation, {}), (self.num_envs,))
        self._allocate(self.device)
        self._write(observation)

    def draw(self, count: int) -> Batch:
        """New training instances."""
        return moved(self.task.generate(count, self.rng), self.device, self.dtype)

    def step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        task, before = self.task, self._state
        self._state, reward, flags = task.step(self._instance, before, as_tensor(actions).to(self.device, copy=True))
        self._ages += 1
        self._write(task.observe(self._instance, self._state))
        terminated = on_host(flags, bool)
        done = terminated | (self._ages == task.max_steps)
        endings = self._endings(np.flatnonzero(done).tolist(), terminated) if done.any() else []
        if endings:
            self._restart(torch.from_numpy(done).to(self.device), len(endings))
            self._ages[done] = 0
        return on_host(reward, np.float64), endings

    def _endings(self, rows: list[int], terminated: NDArray[np.bool_]) -> list[Ending]:
        finals = [writable(tensor[rows]) for tensor in self.seen]
        info = {key: values.double().tolist() for key, values in self.task.info(self._instance, self._state).items()}
        if "cost" in info and (baseline := self._baseline_costs()):
            ratios = [cost / other if other else np.nan for cost, other in zip(info["cost"], baseline, strict=True)]
            info |= {"baseline_cost": baseline, "cost_ratio": ratios}
        return [
            Ending(row, bool(terminated[row]), [part[at, ...] for part in finals], {k: info[k][row] for k in info})
            for at, row in enumerate(rows)
        ]

    def _baseline_costs(self) -> list[float] | None:
        if self._seed is None:
            return None
        if self._seed not in self._baselines:
            rule = self.task.baseline(self._instance)
            self._baselines[self._seed] = rule and follow(self.task, self._instance, rule).info["cost"].tolist()
        return self._baselines[self._seed]

    def _restart(self, done: torch.Tensor, count: int) -> None:
        if self._seed is None:  # an evaluation ignores what follows, and keeps its instances
            fresh = self.draw(count)
            if any(fresh[key].shape[1:] != part.shape[1:] for key, part in self._instance.items()):
                raise InputError(f"{self.name}'s instances have changed size during the run, which only POMO allows.")
            self._instance = tree_map(lambda old, new: old.index_put((done,), new), self._instance, fresh)
        self._state = choose(done, self.task.reset(self._instance), self._state)
        self._write(self.task.observe(self._instance, self._state))

    def _write(self, observation: Any) -> None:
        for leaf, tensor in zip(self.leaves, self.seen, strict=False):
            tensor.copy_(leaf.of(observation))
        if self.mask_source:
            self.masks.write(observation[MASK_KEY], self.seen[-1])

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [getattr(self.task, name)(*args, **kwargs)] * self.num_envs

    def get_attr(self, name: str) -> list[Any]:
        return [getattr(self.task, name)] * self.num_envs

    def set_attr(self, name: str, value: Any) -> None:
        getattr(self.task, name)  # a misspelt name must not pass
        setattr(self.task, name, value)

    def state(self) -> list[Any]:
        episodes = pack((self._instance, self._state, self._ages, self.rng))
        return [{"own": {"layers": []}, "episode": episodes}]

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        if episodes:
            instance, state, self._ages, self.rng = unpack(states[0]["episode"])
            self._instance, self._state = (moved(batch, self.device, self.dtype) for batch in (instance, state))
        return {}

    def close(self) -> None:
        self._baselines.clear()
