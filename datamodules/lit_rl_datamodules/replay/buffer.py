"""The replay buffer: a ring of observations, each of which links to its successor.

A slot holds an observation, the action taken on it, the reward, and the distance to the slot of what came next. An
episode's last observation and each environment's newest one link to themselves, so a walk along the links can cross
neither an episode's end nor the write head. A successor is newer than its predecessor, and so outlives it.

On the CPU the arrays are NumPy's, whose small operations cost a third of PyTorch's. Elsewhere they are tensors. The
code keeps to what both have, and never waits for the device.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules.adapters.base import Envs
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.rollout import Step
from lit_rl_datamodules.replay.priorities import Priorities
from lit_rl_datamodules.replay.undo import Undo, copy_of
from lit_rl_datamodules.spaces import Tree, nest
from lit_rl_datamodules.spaces.precision import kept_dtype
from lit_rl_datamodules.support.arrays import Array, as_tensor, like, writable
from lit_rl_datamodules.support.memory import place_buffer

MAX_SLOTS = 2**31 - 1
MIN_PRIORITY = 1e-6
"""Added to each error, so that every transition can be drawn again."""

_UNLINKED, _GOES_ON, _TERMINATES = range(3)


class Transitions(NamedTuple):
    """A minibatch of `B` windows of up to `n_steps` steps. The target is `reward + discount * value(next)`."""

    observation: Tree
    action: Tensor
    """[B, ...] The policy's own sample: an index from 0, or floats from -1 to 1."""
    reward: Tensor
    """[B] The discounted sum over the window."""
    discount: Tensor
    """[B] Gamma to the power of the window's length, or 0 if the episode terminated in it."""
    next_observation: Tree
    next_mask: Tensor | None
    weight: Tensor | None
    """[B] Importance weights of at most 1, if sampling is prioritised."""


class _Remembered(NamedTuple):
    head: int
    filled: int
    newest: slice
    priorities: Array | None
    highest: Array
    slots: Undo


class Replay:
    """Stores the steps of one batch of environments.

    Args:
        envs: The environments, after a reset.
        action: An example of one stored action, on the device that learns.
        size: How many observations to keep, beside each environment's newest.
        gamma: The discount.
        n_steps: The longest window.
        alpha: The power of an error that gives its priority. None samples uniformly.
        ranks_here: How many processes share this machine's memory.
    """

    def __init__(
        self,
        envs: Envs,
        action: Tensor,
        size: int,
        gamma: float,
        n_steps: int = 1,
        alpha: float | None = None,
        ranks_here: int = 1,
    ) -> None:
        if size < 3 * envs.num_envs:
            raise InputError(f"`buffer_size` is {size}, but {envs.num_envs} environment(s) need {3 * envs.num_envs}.")
        self.envs, self.capacity, self.n_steps, self.alpha = envs, size + envs.num_envs, n_steps, alpha
        self.beta: Callable[[], float] = lambda: 1.0
        """How far the importance weights undo the priorities."""
        layout = [(tensor.shape[1:], kept_dtype(tensor, envs.dtype)) for tensor in envs.seen]
        layout += [(action.shape, action.dtype), *((torch.Size(), t) for t in (envs.dtype, torch.int32, torch.int32))]
        extra = 1 if alpha is None else 6
        self.nbytes = self.capacity * (sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout) + extra)
        self._target, self.device = action.device, place_buffer(self.nbytes, action.device, ranks_here)
        self._moves = self._target != self.device
        if self.capacity > MAX_SLOTS:
            raise InputError(f"`buffer_size` must be below {MAX_SLOTS - envs.num_envs:,}.")
        # Memory that was never written costs nothing.
        self._columns = [writable(torch.empty(self.capacity, *s, dtype=t, device=self.device)) for s, t in layout]
        *self._seen, self._action, self._reward, self._distance, self._kind = self._columns
        self._leaves = self._seen[: len(envs.leaves)]
        self._linked = np.zeros(self.capacity, bool)
        """On the host, which slots start a transition."""
        self._discounts = writable(torch.tensor([1.0, gamma, 0.0], dtype=envs.dtype, device=self.device))
        self._priorities = None if alpha is None else Priorities(self.capacity, self.device)
        self._highest = like(np.ones(1, np.float32), self._reward)
        self._head = self._filled = 0
        self._newest = slice(0, 0)
        self._remembered: _Remembered | None = None
        self._room = self.capacity
        """The slot up to which the head may write with no further ado."""

    def __len__(self) -> int:
        """The number of transitions."""
        return int(np.count_nonzero(self._linked))

    # Writing

    def begin(self, seen: Sequence[Array]) -> None:
        """Store the first observations of new episodes. Those in progress count as truncated."""
        self._newest = self._append(seen)

    def add(self, step: Step, seen: Sequence[Array]) -> None:
        """Store a step from the newest observations, after which the environments show `seen`."""
        slots, endings, own = self._newest, step.endings, self._reward
        # A next-step vector environment shows an episode's last observation itself.
        lasts = [self._append_last(end.final) for end in endings] if endings and not self.envs.pauses_after_end else ()
        self._newest = self._append(seen)
        self._action[slots], self._reward[slots] = like(step.sample, own), like(step.reward, own)
        self._mark(slots, self._newest.start - slots.start, _GOES_ON)
        for index, ending in enumerate(endings):
            slot = slots.start + ending.row
            self._kind[slot] = _TERMINATES if ending.terminated else _GOES_ON
            if lasts:
                self._distance[slot] = lasts[index] - slot
        for row in step.idle:
            self._unlink(slots.start + row, 1)

    def _append_last(self, final: Sequence[Array]) -> int:
        slot: int = self._append([field[None] for field in final]).start
        if self.envs.mask_source:  # a last state may allow nothing, but a target needs some action's value
            self._seen[-1][slot] |= self.envs.masks.stuck(self._seen[-1][slot])
        return slot

    def _append(self, fields: Sequence[Array]) -> slice:
        count = len(fields[0])
        if self._head + count > self._room:
            self._make_room(count)
        slots = self._unlink(self._head, count)
        for index, column in enumerate(self._seen):
            column[slots] = like(fields[index], column)
        self._head = slots.stop
        self._filled = max(self._filled, slots.stop)
        return slots

    def _make_room(self, count: int) -> None:
        if self._head + count > self.capacity:
            self._keep(self._head, self._filled)
            self._unlink(self._head, self._filled - self._head)  # their successors are next to go
            self._head = 0
        self._room = self._keep(self._head, self._head + count)

    def _keep(self, start: int, stop: int) -> int:
        return self._remembered.slots.keep(start, stop) if self._remembered else self.capacity

    def _unlink(self, start: int, count: int) -> slice:
        slots = slice(start, start + count)
        self._reward[slots] = 0
        self._mark(slots, 0, _UNLINKED)
        return slots

    def _mark(self, slots: slice, distance: int, kind: int) -> None:
        self._distance[slots], self._kind[slots], self._linked[slots] = distance, kind, kind != _UNLINKED
        if self._priorities is not None:
            leaves = like(np.arange(slots.start, slots.stop), self._reward)
            self._priorities.set(leaves, 0.0 if kind == _UNLINKED else self._highest)

    # Reading

    def sample(self, count: int, generator: np.random.Generator) -> Transitions:
        """Draw `count` transitions with replacement."""
        weight = None
        if self._priorities is None:
            slots = like(self._uniform(count, generator), self._reward)
        else:
            slots = self._drawn = self._priorities.draw(count, generator)
            priority = self._priorities.leaves[slots]
            weight = self._out((priority.min() / priority) ** self.beta())
        reward, discount = self._reward[slots], _rows(self._discounts, self._kind[slots])
        after = slots + self._distance[slots]
        for _ in range(self.n_steps - 1):  # an unlinked slot adds no reward, discounts by 1 and leads to itself
            reward += discount * self._reward[after]
            discount *= _rows(self._discounts, self._kind[after])
            after += self._distance[after]
        return Transitions(
            self._observations(slots),
            self._out(_rows(self._action, slots)),
            self._out(reward),
            self._out(discount),
            self._observations(after),
            self._out(_rows(self._seen[-1], after)) if self.envs.mask_source else None,
            weight,
        )

    def reprioritise(self, errors: Tensor) -> None:
        """Give the transitions of the latest sample the priorities of their [B] absolute errors."""
        if self._priorities is not None:
            priority = (like(errors.float(), self._reward) + MIN_PRIORITY) ** self.alpha
            self._priorities.set(self._drawn, priority)
            self._highest = self._highest.clip(min=priority.max())

    def latest(self, count: int) -> Tree:
        """The observations on which the latest `count` steps were taken."""
        span = min(self._filled, 2 * count + 5 * self.envs.num_envs)
        slots = np.arange(self._head - span, self._head) % self._filled
        return self._observations(like(slots[self._linked[slots]][::-1][:count].copy(), self._reward))

    def _uniform(self, count: int, generator: np.random.Generator) -> Array:
        slots = (generator.random(count) * self._filled).astype(np.int64)
        while (missed := (~self._linked[slots]).nonzero()[0]).size:
            slots[missed] = generator.random(missed.size) * self._filled
        return slots

    def _observations(self, slots: Array) -> Tree:
        return nest(self.envs.observation_space, [self._out(_rows(column, slots)) for column in self._leaves])

    def _out(self, array: Array) -> Tensor:
        # Only CUDA takes a copy of the host's array before it returns. Others would read it after it is freed.
        tensor = as_tensor(array)
        return tensor.to(self._target, non_blocking=self._target.type == "cuda") if self._moves else tensor

    # Going back

    def remember(self) -> None:
        """Make this the state to which `roll_back` returns."""
        priorities = None if self._priorities is None else copy_of(self._priorities.leaves[: self._filled])
        slots = Undo([*self._columns, self._linked], self._filled)
        slots.keep(self._newest.start, self._newest.stop)
        self._room = 0
        self._remembered = _Remembered(
            self._head, self._filled, self._newest, priorities, copy_of(self._highest), slots
        )

    def roll_back(self) -> None:
        """Take back all since `remember`, even a write that was interrupted."""
        assert self._remembered is not None
        self._head, self._filled, self._newest, priorities, self._highest, slots = self._remembered
        slots.apply()
        self._linked[self._filled :] = False
        if self._priorities is not None:
            self._priorities.leaves[self._filled :] = 0
            self._priorities.set_all(as_tensor(priorities))
        self._remembered = None

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """The filled part. It shares the buffer's memory, on the buffer's device."""

        def filled(array: Array) -> Tensor:
            return as_tensor(array[: self._filled])

        return {
            "columns": [filled(column) for column in self._columns],
            "priorities": None if self._priorities is None else filled(self._priorities.leaves),
            "highest": float(self._highest[0]),
            "capacity": self.capacity,
            "head": self._head,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved buffer, and those in its optional list "others". If not all fits, the newest of each."""
        parts = [*state.get("others", ()), state]
        if [column.shape[1:] for column in state["columns"]] != [column.shape[1:] for column in self._columns]:
            raise InputError("The saved replay buffer does not fit the environment, whose masks have come or gone.")
        self._keep_precision_of(state["columns"])
        self._filled, self._remembered = 0, None
        if len(parts) == 1 and state["capacity"] == self.capacity:
            self._take(state, 0, len(state["columns"][0]))
            self._head = state["head"]
        else:
            sizes = [len(part["columns"][0]) for part in parts]
            for part, count in zip(parts, _shares(sizes, self.capacity), strict=True):
                self._take_newest(part, count)
            self._head = self._filled
        self._newest = slice(self._head - self.envs.num_envs, self._head)
        self._linked[: self._filled] = like(self._kind[: self._filled] != _UNLINKED, self._linked)
        self._linked[self._filled :] = False
        if self._priorities is not None:
            self._highest[0] = max(part["highest"] for part in parts)
            self._priorities.leaves[self._filled :] = 0
            self._priorities.set_all(as_tensor(self._priorities.leaves))

    def _keep_precision_of(self, saved: Sequence[Tensor]) -> None:
        """Whether float64 observations are narrowed was decided by the run's first ones, not by the present ones."""
        for index, seen in enumerate(self.envs.seen):
            if seen.dtype == torch.float64:
                dtype = torch.promote_types(saved[index].dtype, self.envs.dtype)
                column = writable(torch.empty_like(as_tensor(self._columns[index]), dtype=dtype))
                self._columns[index] = self._seen[index] = self._leaves[index] = column

    def _take_newest(self, state: Mapping[str, Any], count: int) -> None:
        """Append the newest `count` slots of a saved buffer, oldest first."""
        first, head, size = self._filled, state["head"], len(state["columns"][0])
        self._take(state, size - max(0, count - head), size)
        self._take(state, max(0, head - count), head)
        self._distance[first : self._filled] %= size  # a link that led round the ring now leads ahead

    def _take(self, state: Mapping[str, Any], start: int, stop: int) -> None:
        """Append slots of a saved buffer, with no copy in between."""
        slots = slice(self._filled, self._filled + stop - start)
        for column, saved in zip(self._columns, state["columns"], strict=True):
            as_tensor(column)[slots].copy_(saved[start:stop])
        if self._priorities is not None:
            saved, kinds = state["priorities"], state["columns"][-1][start:stop]
            as_tensor(self._priorities.leaves)[slots].copy_(kinds != _UNLINKED if saved is None else saved[start:stop])
        self._filled = slots.stop


def _shares(sizes: Sequence[int], room: int) -> list[int]:
    """How much of each size fits, if all get the same room and the larger take what the smaller leave."""
    shares = [0] * len(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], (room - sum(shares)) // (len(sizes) - served))
    return shares


def _rows(array: Array, indices: Array) -> Array:
    return array.take(indices, 0) if type(array) is np.ndarray else array[indices]  # `take` is twice as fast
