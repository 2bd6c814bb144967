"""What an exported policy takes and returns."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_rl.networks.policy import Policy
from lit_rl_datamodules.spaces import Space, Tree, nest
from lit_rl_datamodules.spaces.masks import MASK_KEY
from lit_rl_datamodules.spaces.precision import exact_dtype

BATCH = "batch"


class Port(NamedTuple):
    """One input or output. Its `shape` leaves out the batch, which comes first. An axis of any size is None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} [{', '.join([BATCH, *(str(size or 'any') for size in self.shape)])}]"


class Signature(NamedTuple):
    inputs: list[Port]
    output: Port


class Standalone(nn.Module):
    """A policy's most likely actions, with the types of its spaces on both sides, and no step that fixes the batch."""

    def __init__(self, policy: Policy[Any]) -> None:
        super().__init__()
        self.policy, self.leaves, self.masks = policy, policy.leaves, policy.masks
        self.takes_mask = policy.needs_mask and not policy.reads_mask
        self.action_dtype = torch.from_numpy(np.empty(0, policy.action_space.dtype)).dtype
        parts = [(_name(leaf.path, policy.observation_space), leaf.space) for leaf in self.leaves]
        if self.takes_mask:
            parts.append((MASK_KEY, spaces.Box(0, 1, (self.masks.width,), np.bool_)))
        ports: list[Port] = []
        for name, space in [*parts, ("action", policy.action_space)]:
            name = unused(name, [port.name for port in ports])
            ports.append(Port(name, tuple(map(int, space.shape or ())), str(space.dtype)))
        larger = larger_view(policy)
        for index, (own, other) in enumerate(zip(self.leaves, larger.leaves, strict=True)):
            sizes = zip(own.shape, other.shape, strict=True)
            ports[index] = ports[index]._replace(shape=tuple(int(a) if a == b else None for a, b in sizes))
        self.signature, self.any_size = Signature(ports[:-1], ports[-1]), larger is not policy

    def forward(self, observation: Tree, action_mask: Tensor | None = None) -> Tensor:
        observation, mask = self.prepare(observation, action_mask)
        return self.policy.step(observation, mask, self.policy.start(observation), None)[0].to(self.action_dtype)

    def prepare(self, observation: Tree, action_mask: Tensor | None = None) -> tuple[Tree, Tensor | None]:
        """The observations and the mask as `Policy.step` takes them."""
        anchor = self.policy.anchor
        parts = [leaf.of(observation).to(exact_dtype(leaf.space, anchor.dtype, anchor.device)) for leaf in self.leaves]
        if self.any_size:
            # This tells the tracer that all parts have one batch, of which it would otherwise demand two rows.
            parts = [part.expand(parts[0].shape[0], *part.shape[1:]) for part in parts]
            action_mask = observation[MASK_KEY] != 0
        elif self.policy.reads_mask:
            # Behind a leading axis of 1, `write` does not count the rows, which would fix their number.
            flags = anchor.new_zeros(1, parts[0].shape[0], self.masks.width, dtype=torch.bool)
            self.masks.write(observation[MASK_KEY], flags)
            action_mask = flags[0]
        return nest(self.policy.observation_space, parts), action_mask

    def arguments(self, arrays: Sequence[NDArray[Any]]) -> tuple[Any, ...]:
        """The arguments of `forward`, from one array for each input."""
        return self.arranged([torch.tensor(array) for array in arrays])

    def arranged(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """One value for each input, nested as the arguments of `forward` are."""
        return nest(self.policy.observation_space, values), *values[len(self.leaves) :]


def larger_view(policy: Policy[Any]) -> Policy[Any]:
    """A view of the policy for larger sets, or itself if it does not read sets of any size."""
    grown = {leaf.path[0]: np.empty([size + 2 for size in leaf.shape]) for leaf in policy.leaves if leaf.path}
    return policy.sized_for(grown)


def unused(name: str, taken: Collection[str | None]) -> str:
    """`name`, with as many underscores after it as make it new."""
    while name in taken:
        name += "_"
    return name


def _name(path: tuple[Any, ...], space: Space) -> str:
    return ".".join(map(str, path if isinstance(space, spaces.Dict) else ("observation", *path))) or "_"
