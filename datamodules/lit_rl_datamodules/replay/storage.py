"""The replay buffer's storage: a ring of slots, each of which links to the next step of its episode.

A slot holds an observation, the action taken on it, the reward, the outcome, and the distance to the slot of the next
observation. So each observation is stored once. An episode's last observation and each environment's newest one have no
step and link to themselves, which keeps a walk along the links from passing an episode's end or the write head. A slot
is overwritten before the one that it links to, because it is older. A transition's id is the number of its slot.

On the CPU the columns are NumPy arrays, whose small operations cost a third of PyTorch's. Elsewhere they are tensors.
The code keeps to the operations that both have, and never waits for the device.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.base import Envs
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.rollout import Step
from lit_rl_datamodules.replay.priorities import Priorities
from lit_rl_datamodules.replay.undo import Undo
from lit_rl_datamodules.spaces import Space, Tree, leaves, nest, tree_map
from lit_rl_datamodules.spaces.masks import MaskFormat
from lit_rl_datamodules.spaces.precision import kept_dtype
from lit_rl_datamodules.support.arrays import Array, as_tensor, like, writable
from lit_rl_datamodules.support.memory import place_buffer

MAX_SLOTS = 2**31 - 1
PRIORITY_BYTES = 5
"""For each slot: a float32, and its share of the sums above it."""

NO_STEP, GOES_ON, TERMINATES = range(3)
"""A slot's outcome. A truncated episode counts as going on, so that its last observation is bootstrapped from."""


class Fields(NamedTuple):
    """What a `Replay` stores."""

    observation_space: Space
    seen: Sequence[Tensor]
    """Examples from the `N` environments: [N, ...] for each leaf of the space, then [N, choices] if there are masks."""
    action: Tensor
    """An example of one action, on the device that learns."""
    dtype: torch.dtype = torch.float32
    """Of rewards, and of float64 observations that lose nothing in it."""
    masks: MaskFormat | None = None
    pauses_after_end: bool = False
    """Whether an episode's last observation is among those that follow its last step. See `Envs`."""

    @staticmethod
    def of(envs: Envs, action: Tensor) -> Fields:
        """The fields of environments that have been reset."""
        masks = envs.masks if envs.mask_source else None
        return Fields(envs.observation_space, envs.seen, action, envs.dtype, masks, envs.pauses_after_end)


class Replay:
    """Stores the steps of one batch of environments. A `Sampler` chooses among them.

    Args:
        fields: What a step consists of.
        size: How many observations to keep, beside each environment's newest.
        ranks_here: How many processes share this machine's memory.
        notes: Keep a line of text with each transition. All else is then kept on the host too.
        ages: Keep the number of steps that each observation has before it in its episode. Likewise.
    """

    def __init__(self, fields: Fields, size: int, ranks_here: int = 1, notes: bool = False, ages: bool = False) -> None:
        num_envs, action = len(fields.seen[0]), fields.action
        if size < 3 * num_envs:
            raise InputError(f"`buffer_size` is {size}, but {num_envs} environment(s) need {3 * num_envs}.")
        self.fields, self.num_envs, self.capacity, self._ranks_here = fields, num_envs, size + num_envs, ranks_here
        layout = [(tensor.shape[1:], kept_dtype(tensor, fields.dtype)) for tensor in fields.seen]
        layout += [(torch.Size(), torch.int64)] * ages
        layout += [(action.shape, action.dtype), *((torch.Size(), t) for t in (fields.dtype, torch.int32, torch.int32))]
        self.nbytes = self.capacity * (sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout) + 1)
        self.device = place_buffer(self.nbytes, torch.device("cpu") if notes or ages else action.device, ranks_here)
        self._learner_device = None if action.is_cpu else action.device
        if self.capacity > MAX_SLOTS:
            raise InputError(f"`buffer_size` must be below {MAX_SLOTS - num_envs:,}.")
        # The system gives memory only to the pages that are written, so an empty buffer costs nothing.
        self._columns = [writable(torch.empty(self.capacity, *s, dtype=t, device=self.device)) for s, t in layout]
        *self._seen, self._action, self._reward, self._distance, self._outcome = self._columns
        self._ages = self._seen.pop() if ages else None
        self._leaves = self._seen[: len(leaves(fields.observation_space))]
        self._has_step = np.zeros(self.capacity, bool)
        """Which slots hold a transition. It is on the host, where it can be read without waiting for the device."""
        self.notes: NDArray[np.object_] = np.full(self.capacity if notes else 0, "", object)
        """Each slot's text. Write those of `stepped` after each step."""
        self.stepped = slice(0, 0)
        """The slots of the latest step, one for each environment."""
        self._priorities: Priorities | None = None
        self._head = self._filled = 0
        """The slot that is written next, and the number of slots that have ever been written."""
        self._current = slice(0, 0)
        """The slots of the observations on which the environments act next."""
        self._before: tuple[Undo, int, int, slice, dict[str, Any]] | None = None
        """What `roll_back` restores: the slots, the three attributes above, and the priorities."""
        self._limit = self.capacity
        """The head can write up to this slot before it must wrap around or copy slots for `roll_back`."""

    def __len__(self) -> int:
        """The number of transitions."""
        return int(np.count_nonzero(self._has_step))

    # Writing

    def begin(self, seen: Sequence[Array]) -> None:
        """Store the first observations of new episodes. Those in progress count as truncated."""
        self._current = self._append(seen)

    def add(self, step: Step, seen: Sequence[Array]) -> None:
        """Store a step from the newest observations, after which the environments show `seen`."""
        slots = self.stepped = self._current
        endings = step.endings
        lasts = (
            [self._append_last(end.final) for end in endings] if endings and not self.fields.pauses_after_end else ()
        )
        self._current = self._append(seen)
        self._action[slots], self._reward[slots] = like(step.sample, self._reward), like(step.reward, self._reward)
        self._link(slots, self._current.start - slots.start, GOES_ON)
        for index, ending in enumerate(endings):
            slot = slots.start + ending.row
            self._outcome[slot] = TERMINATES if ending.terminated else GOES_ON
            if lasts:  # the row in `seen` already belongs to the next episode
                self._distance[slot] = lasts[index] - slot
        for row in step.idle:
            self._clear(slots.start + row, 1)
        if self._ages is not None:  # A slot that no step leads to keeps the age 0.
            stepped = slots.start + np.flatnonzero(self._has_step[slots])
            self._ages[self.successors(stepped)] = self._ages[stepped] + 1

    def add_episode(self, seen: Sequence[Array], action: Array, reward: Array, outcome: NDArray[Any]) -> None:
        """Store `T` recorded steps, with T + 1 observations and outcomes. Call `begin` before the next `add`."""
        slots = self._append(seen)
        steps = slice(slots.start, slots.stop - 1)
        self._action[steps], self._reward[steps] = like(action, self._reward), like(reward, self._reward)
        self._link(steps, 1, GOES_ON)
        self._outcome[slots] = like(outcome, self._outcome)

    def _append_last(self, final: Sequence[Array]) -> int:
        """Give an episode's last observation a slot of its own."""
        slot: int = self._append([field[None] for field in final]).start
        if self.fields.masks:  # a last state may allow no action, but a target needs some action's value
            self._seen[-1][slot] |= self.fields.masks.stuck(self._seen[-1][slot])
        return slot

    def _append(self, seen: Sequence[Array]) -> slice:
        """Write observations, as yet without a step, into adjacent slots at the head."""
        count = len(seen[0])
        if self._head + count > self._limit:
            self._make_room(count)
        slots = self._clear(self._head, count)
        for index, column in enumerate(self._seen):
            column[slots] = like(seen[index], column)
        if self._ages is not None:
            self._ages[slots] = 0
        self._head = slots.stop
        self._filled = max(self._filled, slots.stop)
        return slots

    def _make_room(self, count: int) -> None:
        if self._head + count > self.capacity:
            self._keep(self._head, self._filled)
            self._clear(self._head, self._filled - self._head)  # they link to slots that are overwritten next
            self._head = 0
        self._limit = self._keep(self._head, self._head + count)

    def _keep(self, start: int, stop: int) -> int:
        """Copy slots for `roll_back` before they change. Return the slot up to which nothing more needs copying."""
        return self._before[0].keep(start, stop) if self._before else self.capacity

    def _clear(self, start: int, count: int) -> slice:
        slots = slice(start, start + count)
        self._reward[slots] = 0
        self._link(slots, 0, NO_STEP)
        return slots

    def _link(self, slots: slice, distance: int, outcome: int) -> None:
        self._distance[slots], self._outcome[slots], self._has_step[slots] = distance, outcome, outcome != NO_STEP
        if self._priorities is not None:
            self._priorities.renew(slots, outcome != NO_STEP)

    # Finding transitions, for a sampler. An id is valid until the next step is stored.

    def random(self, count: int, generator: np.random.Generator) -> NDArray[np.int64]:
        """The ids of `count` transitions, drawn uniformly with replacement."""
        ids = (generator.random(count) * self._filled).astype(np.int64)
        while (missed := (~self._has_step[ids]).nonzero()[0]).size:
            ids[missed] = generator.random(missed.size) * self._filled
        return ids

    def newest(self, count: int) -> NDArray[np.int64]:
        """The ids of the `count` newest transitions, newest first, or of all if there are fewer."""
        span = count + self.num_envs
        while True:  # some slots hold no transition, so it is not known how far back the search must go
            span = min(2 * span, self._filled)
            slots = np.arange(self._head - 1, self._head - 1 - span, -1) % self._filled
            ids: NDArray[np.int64] = slots[self._has_step[slots]]
            if len(ids) >= count or span == self._filled:
                return ids[:count]

    def keep_priorities(self, on_device: bool = False) -> Priorities:
        """Keep a number for each transition from now on, which is saved and rolled back with it.

        Call this before the first step is stored. The numbers are NumPy's, unless they are to be `on_device`, where
        they are tensors if the storage is not on the CPU.
        """
        if self._priorities is None:
            self.nbytes += PRIORITY_BYTES * self.capacity
            if self.device.type == "cpu":  # on a GPU they fit into the share that was left free
                place_buffer(self.nbytes, self.device, self._ranks_here)
            self._priorities = Priorities(self.capacity, self.device if on_device else torch.device("cpu"))
        return self._priorities

    def holds(self, ids: NDArray[Any]) -> bool:
        """Whether all of these are ids of transitions."""
        try:
            return b"\0" not in self._has_step.take(ids).tobytes()  # several times as fast as `all`
        except IndexError, TypeError:
            return False

    # Reading, for what builds a minibatch. The [B] `slots` must be on the storage's device.

    def follow(self, slots: Array) -> tuple[Array, Array, Array]:
        """Each slot's reward, its outcome and the slot of its next observation."""
        return self._reward[slots], self._outcome[slots], self.successors(slots)

    def observations(self, slots: Array) -> Tree:
        return nest(self.fields.observation_space, [self.deliver(rows_of(column, slots)) for column in self._leaves])

    def leaf(self, index: int, slots: Array) -> Array:
        """One leaf of the observations, on the storage's device."""
        return rows_of(self._leaves[index], slots)

    def successors(self, slots: Array) -> Array:
        """The slots of the next observations. One without a step is its own successor."""
        return slots + self._distance[slots]

    def has_step(self, slots: Array) -> Array:
        return self._outcome[slots] != NO_STEP

    def ages(self, slots: Array) -> Array:
        assert self._ages is not None
        return self._ages[slots]

    def actions(self, slots: Array) -> Tensor:
        return self.deliver(rows_of(self._action, slots))

    def masks(self, slots: Array) -> Tensor | None:
        return self.deliver(rows_of(self._seen[-1], slots)) if self.fields.masks else None

    def latest(self, count: int) -> Tree:
        """The observations on which the latest `count` steps were taken."""
        return self.observations(like(self.newest(count), self._reward))

    def deliver(self, array: Array) -> Tensor:
        """An array as a tensor on the device that learns."""
        tensor, device = as_tensor(array), self._learner_device
        # Only CUDA takes a copy of the host's array before it returns. Others would read it after it is freed.
        return tensor if device is None else tensor.to(device, non_blocking=device.type == "cuda")

    # Going back, for a run that is stopped in the middle of a cycle

    def remember(self) -> None:
        """Make this the state to which `roll_back` returns. Slots are copied only when they are overwritten."""
        undo = Undo([*self._columns, self._has_step, *([self.notes] if len(self.notes) else [])], self._filled)
        undo.keep(self._current.start, self._current.stop)
        self._limit, priorities = 0, tree_map(Tensor.clone, self._saved_priorities())
        self._before = undo, self._head, self._filled, self._current, priorities

    def roll_back(self) -> None:
        """Take back all since `remember`, even a write that was interrupted."""
        assert self._before is not None
        undo, self._head, self._filled, self._current, priorities = self._before
        undo.apply()
        self._has_step[self._filled :] = False
        if self._priorities is not None:
            self._priorities.load(priorities["priorities"], priorities["highest"])
        self._before = None

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """The filled part. It shares the buffer's memory, on the buffer's device."""
        columns = [as_tensor(column[: self._filled]) for column in self._columns]
        state = {"columns": columns, **self._saved_priorities(), "capacity": self.capacity, "head": self._head}
        if len(self.notes):
            state["notes"] = torch.from_numpy(np.array(bytearray("\n".join(self.notes[: self._filled]), "utf-8")))
        return state

    def _saved_priorities(self) -> dict[str, Any]:
        if (kept := self._priorities) is None:
            return {"priorities": None, "highest": 1.0}
        return {"priorities": as_tensor(kept[: self._filled]), "highest": float(kept.highest[0])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved buffer, and those in its optional list "others". If not all fits, the newest of each."""
        parts = [*state.get("others", ()), state]
        if len(self.notes):
            if "notes" not in state:
                raise InputError("The saved replay buffer was filled without `hindsight`. Start anew with `init_from`.")
            parts = [{**part, "notes": part["notes"].cpu().numpy().tobytes().decode().split("\n")} for part in parts]
        if [column.shape[1:] for column in state["columns"]] != [column.shape[1:] for column in self._columns]:
            raise InputError("The saved replay buffer does not fit the environment, whose masks have come or gone.")
        self._keep_precision_of(state["columns"])
        self._filled, self._before = 0, None
        sizes = [len(part["columns"][0]) for part in parts]
        if len(parts) == 1 and state["capacity"] == self.capacity:
            priorities, self._head = [self._take(parts[0], 0, sizes[0])], state["head"]
        else:
            priorities = []
            for part, size, count in zip(parts, sizes, _shares(sizes, self.capacity), strict=True):
                # In a ring, the newest slots are those before the head, and the next newest are those at the end.
                first, head = self._filled, part["head"]
                priorities.append(self._take(part, size - max(0, count - head), size))
                priorities.append(self._take(part, max(0, head - count), head))
                self._distance[first : self._filled] %= size  # a link that led round the ring now leads ahead
            self._head = self._filled
        self._current = slice(self._head - self.num_envs, self._head)
        self._has_step[: self._filled] = like(self._outcome[: self._filled] != NO_STEP, self._has_step)
        self._has_step[self._filled :] = False
        if self._priorities is not None:
            self._priorities.load(torch.cat(priorities), max(part["highest"] for part in parts))

    def _keep_precision_of(self, saved: Sequence[Tensor]) -> None:
        """Whether float64 observations are narrowed was decided by the run's first ones, not by the present ones."""
        for index, seen in enumerate(self.fields.seen):
            if seen.dtype == torch.float64:
                dtype = torch.promote_types(saved[index].dtype, self.fields.dtype)
                column = writable(torch.empty_like(as_tensor(self._columns[index]), dtype=dtype))
                self._columns[index] = self._seen[index] = self._leaves[index] = column

    def _take(self, state: Mapping[str, Any], start: int, stop: int) -> Tensor:
        """Append slots of a saved buffer, with no copy in between. Return their priorities, which are 1 if unsaved."""
        slots = slice(self._filled, self._filled + stop - start)
        for column, saved in zip(self._columns, state["columns"], strict=True):
            as_tensor(column)[slots].copy_(saved[start:stop])
        if len(self.notes):
            self.notes[slots] = state["notes"][start:stop]
        self._filled = slots.stop
        saved, outcomes = state["priorities"], state["columns"][-1][start:stop]
        priorities: Tensor = outcomes != NO_STEP if saved is None else saved[start:stop]
        return priorities.cpu()


def _shares(sizes: Sequence[int], room: int) -> list[int]:
    """How much of each size fits, if all get the same room and the larger take what the smaller leave."""
    shares = [0] * len(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], (room - sum(shares)) // (len(sizes) - served))
    return shares


def rows_of(array: Array, indices: Array) -> Array:
    return array.take(indices, 0) if type(array) is np.ndarray else array[indices]  # `take` is twice as fast
