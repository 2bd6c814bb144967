"""The loop between a policy and a batch of environments."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.base import Array, Ending, Envs, writable
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.rollout import Episode, Rollout
from lit_rl_datamodules.spaces import Tree, nest, tree_map
from lit_rl_datamodules.values import value_checks

Actor: TypeAlias = Callable[[Tree, Tensor | None], tuple[Tensor, Tensor]]
"""From [N, ...] observations and masks to the samples to store and the actions to take.

It is called once a step, in order, so it may carry state. It must not keep its arguments, which are reused.
"""


class Collector:
    """Steps environments, checks what they return and keeps count of their episodes.

    Args:
        envs: The environments.
        device: Where the actor wants its inputs.
        dtype: The actor's floating-point type.
    """

    def __init__(self, envs: Envs, device: torch.device, dtype: torch.dtype) -> None:
        self.envs, self.device, self.dtype = envs, device, dtype
        self._checks = value_checks(envs.observation_space)
        envs.dtype = dtype

    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        """Start new episodes: see `Envs.reset`."""
        envs = self.envs
        with self._plain_modes():
            envs.reset(seed, only)
        self._arrays = [writable(tensor) for tensor in envs.seen]
        self._inputs = self._split(envs.seen)
        self._moves = envs.seen[0].device != self.device
        self._returns = np.zeros(envs.num_envs)
        self._lengths = np.zeros(envs.num_envs, np.int64)
        self._live = np.isin(np.arange(envs.num_envs), range(envs.num_envs) if only is None else only)
        if envs.mask_source:
            self._arrays[-1][~self._live] = True
        self._check_seen()

    def collect(self, act: Actor, n_steps: int) -> Rollout:
        """Continue the running episodes for `n_steps` steps of each environment."""
        envs = self.envs
        seen = [tensor.new_empty(n_steps + 1, *tensor.shape) for tensor in envs.seen]
        copies = [(writable(tensor), array) for tensor, array in zip(seen, self._arrays, strict=True)]
        rewards = np.empty((n_steps, envs.num_envs))
        terminated, truncated = np.zeros((2, n_steps, envs.num_envs), bool)
        valid = np.ones((n_steps, envs.num_envs), bool)
        samples, finals, episodes = [], [], []
        with self._plain_modes():
            for step in range(n_steps):
                for history, current in copies:
                    history[step] = current
                sample, rewards[step], endings = self._step(act)
                samples.append(sample)
                if envs.pauses_after_end:
                    valid[step] = self._live
                    self._live[:] = True
                for ending in endings:
                    (terminated if ending.terminated else truncated)[step, ending.row] = True
                    finals.append(ending.final)
                    episodes.append(self._finish(ending.row, ending.info))
                    self._live[ending.row] = not envs.pauses_after_end
                self._check_seen()
        for history, current in copies:
            history[n_steps] = current
        last = [tensor.new_empty(len(finals), *tensor.shape[1:]) for tensor in envs.seen]
        for field, history in enumerate(map(writable, last)):
            for index, final in enumerate(finals):
                history[index] = final[field]
        return Rollout(
            *self._split(seen),
            torch.stack(samples),
            torch.from_numpy(rewards).to(self.dtype),
            torch.from_numpy(terminated),
            torch.from_numpy(truncated),
            torch.from_numpy(valid) if envs.pauses_after_end else None,
            *self._split(last),
            episodes,
            steps=int(valid.sum()),
        )

    def play(self, act: Actor, seed: int, rows: Sequence[int], max_steps: int) -> list[Episode]:
        """Play one whole episode in each of `rows`, with the seed `seed + row`."""
        self.reset(seed, rows)
        episodes = {}
        with self._plain_modes():
            for _ in range(max_steps):
                for ending in self._step(act)[2]:
                    if self._live[ending.row]:
                        episodes[ending.row] = self._finish(ending.row, ending.info)
                        self._live[ending.row] = False
                if len(episodes) == len(rows):
                    break
                if self.envs.mask_source:
                    self._arrays[-1][~self._live] = True
                self._check_seen()
        return [episodes.get(row) or self._finish(row, {})._replace(capped=True) for row in rows]

    def _step(self, act: Actor) -> tuple[Tensor, NDArray[np.float64], list[Ending]]:
        inputs = tree_map(lambda tensor: tensor.to(self.device), self._inputs) if self._moves else self._inputs
        with torch.inference_mode():
            sample, action = act(*inputs)
        rewards, endings = self.envs.step(action.to(self.envs.seen[0].device) if self._moves else action)
        self._lengths += self._live
        np.add(self._returns, rewards, out=self._returns, where=self._live)
        if not math.isfinite(self._returns.sum()):
            row = int(np.isfinite(self._returns).argmin())
            self._fail(row, f"reward is {rewards[row]}")
        for ending in endings:
            for field, problem, is_bad in self._checks:
                if is_bad(ending.final[field]).any():
                    self._fail(ending.row, problem)
        return sample, rewards, endings

    def _finish(self, row: int, info: dict[str, float]) -> Episode:
        episode = Episode(float(self._returns[row]), int(self._lengths[row]), info)
        self._returns[row] = self._lengths[row] = 0
        return episode

    def _check_seen(self) -> None:
        for field, problem, is_bad in self._checks:
            bad = is_bad(self._arrays[field])
            if bad.any():
                self._fail(_first_row(bad), problem)
        if self.envs.mask_source and (stuck := self.envs.masks.stuck(self._arrays[-1])).any():
            self._fail(_first_row(stuck), "the action mask allows no action, but the episode has not ended")

    def _fail(self, row: int, problem: str) -> NoReturn:
        raise InputError(
            f"{self.envs.name} (environment {row}), at step {self._lengths[row]} of its episode: {problem}."
        )

    def _split(self, fields: list[Tensor]) -> tuple[Tree, Tensor | None]:
        return nest(self.envs.observation_space, fields), fields[-1] if self.envs.mask_source else None

    @contextmanager
    def _plain_modes(self) -> Iterator[None]:
        """Leave autocast, `no_grad` and inference mode: some environments train networks themselves."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield


def _first_row(flags: Array) -> int:
    return int(torch.as_tensor(flags).nonzero()[0, 0])
