"""Recorded steps in memory, as the file has them."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.offline import checking, files
from lit_rl_datamodules.replay.dataset import ReplayDataset
from lit_rl_datamodules.replay.storage import GOES_ON, NO_STEP, TERMINATES, Replay
from lit_rl_datamodules.spaces import Space, Tree, leaves, nest, same_layout, storage_dtype

type Rows = NDArray[np.int64]


class Steps:
    """An episode ends where a step is terminated or truncated. The last row counts as truncated, unless it terminates.

    Args:
        source: A `.npz` file, or `minari:` and a dataset's id.
        spaces: Those of the observations and the actions. By default the file's own, or else what its values suggest.
    """

    def __init__(self, source: str | os.PathLike[str], spaces: tuple[Space, Space] | None = None) -> None:
        self.name, (self._arrays, own) = os.fspath(source), files.read(source)
        try:
            self.observation_space, self.action_space = spaces or own or checking.guess_spaces(self._arrays)
            checking.check(self._arrays, self.observation_space, self.action_space)
            if own and not (same_layout(own[0], self.observation_space) and own[1] == self.action_space):
                raise InputError(f"it was recorded with other spaces: {own[0]} and {own[1]}.")
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        self.rewards, self.terminations = self._arrays["rewards"], self._arrays["terminations"].astype(bool, copy=False)
        is_end = self.terminations | self._arrays["truncations"].astype(bool, copy=False)
        is_end[-1] = True
        self.ends: Rows = np.flatnonzero(is_end) + 1
        """The row after each episode's last."""
        self.has_masks = "action_masks" in self._arrays
        self._has_next = files.has_next(self._arrays)
        self.lacks_next = is_end & ~self.terminations & (not self._has_next)
        """The truncated steps whose next observation is not known, so that no value can be learned from them."""

    def __len__(self) -> int:
        return len(self.rewards)

    def returns(self) -> NDArray[np.float64]:
        """Each episode's sum of rewards."""
        return np.add.reduceat(self.rewards, [0, *self.ends[:-1]], dtype=np.float64)

    def observations(self, rows: Rows, like: Tensor) -> Tree:
        """On the device of `like`. Floats have its type, unless they are float64, which a normaliser may need."""
        return self._tree("observations", self.observation_space, rows, like)

    def next_observations(self, rows: Rows, like: Tensor) -> Tree:
        """What follows a terminated step means nothing."""
        if self._has_next:
            return self._tree("next_observations", self.observation_space, rows, like)
        return self.observations(np.minimum(rows + 1, len(self) - 1), like)

    def actions(self, rows: Rows, like: Tensor) -> Tree:
        return self._tree("actions", self.action_space, rows, like)

    def masks(self, rows: Rows, like: Tensor) -> Tensor | None:
        return torch.from_numpy(self._arrays["action_masks"][rows] != 0).to(like.device) if self.has_masks else None

    def _tree(self, field: str, space: Space, rows: Rows, like: Tensor) -> Tree:
        parts = []
        for leaf in leaves(space):
            values = torch.from_numpy(self._arrays[files.key_of(field, leaf)].take(rows, 0))
            is_wide = leaf.space.dtype == np.float64 and like.is_cpu and field != "actions"
            parts.append(values.to(like.device, torch.float64 if is_wide else storage_dtype(leaf.space, like.dtype)))
        return nest(space, parts)

    def fill(self, replay: Replay, encode: Callable[[Tree], Tensor], like: Tensor) -> None:
        """Store all in a replay buffer, with the actions as `encode` turns them into a policy's samples."""
        if (slots := len(self) + len(self.ends)) > replay.capacity - 3 * replay.num_envs:
            raise InputError(
                f"{self.name} needs {slots:,} places in the replay buffer. Raise `buffer_size` above that."
            )
        if self.has_masks != bool(replay.fields.masks):
            raise InputError(f"{self.name} and the environment must both have action masks, or neither.")
        for rows in self._episodes():
            # The slot after an episode's last step has its last observation. If that is not known, the step goes too.
            last, is_cut = rows[-1:], self.lacks_next[rows[-1]]
            steps, read = (rows[:-1], self.observations) if is_cut else (rows, self.next_observations)
            pairs = zip(*map(self._leaves, (self.observations(steps, like), read(last, like))), strict=True)
            seen = [torch.cat(pair) for pair in pairs]
            if (masks := self.masks(np.append(steps, last), like)) is not None:
                masks[-1] |= not is_cut  # the mask after the last step is not recorded
                seen.append(masks)
            outcome = np.append(np.where(self.terminations[steps], TERMINATES, GOES_ON), NO_STEP)
            replay.add_episode(seen, encode(self.actions(steps, like)), self.rewards[steps], outcome)

    def _leaves(self, observation: Tree) -> list[Any]:
        return [leaf.of(observation) for leaf in leaves(self.observation_space)]

    def _episodes(self) -> Iterator[Rows]:
        return map(np.arange, [0, *self.ends[:-1]], self.ends, strict=True)


def demonstrate(steps: Steps, dataset: Any, policy: Any) -> None:
    """Put recorded steps into the replay buffer of an off-policy algorithm's dataset, before it plays."""
    if not isinstance(dataset, ReplayDataset):
        raise InputError(
            "`demonstrations` fill a replay buffer, which this algorithm lacks. Train BC, then `init_from`."
        )
    if len(dataset.replay.notes) or policy.is_recurrent or dataset.collector.envs.team:
        raise InputError("`demonstrations` cannot be used with `hindsight`, `recurrent` or several agents.")
    steps.fill(dataset.replay, policy.head.from_env, policy.anchor)
    dataset.replay.begin(dataset.collector.arrays)
