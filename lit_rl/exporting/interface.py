"""What an exported policy takes and returns."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_rl.networks.policy import Policy
from lit_rl_datamodules.collection.state import State
from lit_rl_datamodules.spaces import Space, Tree, leaves, nest, tensors_of, tree_map
from lit_rl_datamodules.spaces.masks import MASK_KEY
from lit_rl_datamodules.spaces.mixed import is_mixed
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
    output: Port | list[Port]
    """A list for mixed actions, or for a policy with memory, whose last output is its next state."""

    @property
    def outputs(self) -> list[Port]:
        return self.output if isinstance(self.output, list) else [self.output]


class Standalone(nn.Module):
    """A policy's most likely actions, with the types of its spaces on both sides, and no step that fixes the batch.

    What a policy remembers goes in and out as one [B, n] tensor, which is zeros as an episode begins.
    """

    def __init__(self, policy: Policy[Any]) -> None:
        super().__init__()
        self.policy, self.leaves, self.masks = policy, policy.leaves, policy.masks
        self.takes_mask = policy.needs_mask and not policy.reads_mask
        self.action_leaves = leaves(policy.action_space, kind="action")
        self._action_dtypes = [torch.from_numpy(np.empty(0, leaf.space.dtype)).dtype for leaf in self.action_leaves]
        self.state_sizes = [part.numel() for part in tensors_of(policy.zero_carry(1))]
        inputs = [(_name(leaf.path, policy.observation_space), leaf.space) for leaf in self.leaves]
        outputs = [(".".join(map(str, ("action", *leaf.path))), leaf.space) for leaf in self.action_leaves]
        if self.takes_mask:
            inputs.append((MASK_KEY, spaces.Box(0, 1, (self.masks.width,), np.bool_)))
        if self.state_sizes:
            state = spaces.Box(-np.inf, np.inf, (sum(self.state_sizes),), policy.anchor.numpy().dtype.type)
            inputs.append(("state", state))
            outputs.append(("next_state", state))
        ports: list[Port] = []
        for name, space in [*inputs, *outputs]:
            name = unused(name, [port.name for port in ports])
            ports.append(Port(name, tuple(map(int, space.shape or ())), str(space.dtype)))
        larger = larger_view(policy)
        for index, (own, other) in enumerate(zip(self.leaves, larger.leaves, strict=True)):
            sizes = zip(own.shape, other.shape, strict=True)
            ports[index] = ports[index]._replace(shape=tuple(int(a) if a == b else None for a, b in sizes))
        is_single = not (self.state_sizes or is_mixed(policy.action_space))
        self.signature = Signature(ports[: len(inputs)], ports[-1] if is_single else ports[len(inputs) :])
        self.any_size = larger is not policy

    def forward(self, observation: Tree, action_mask: Tensor | None = None, state: Tensor | None = None) -> Tree:
        action, _, following = self.policy.step(*self.inputs_of_step(observation, action_mask, state), None)
        parts = (leaf.of(action).to(dtype) for leaf, dtype in zip(self.action_leaves, self._action_dtypes, strict=True))
        action = nest(self.policy.action_space, parts)
        return (action, self.flat_state(following.carry)) if self.state_sizes else action

    def inputs_of_step(self, observation: Tree, *others: Tensor | None) -> tuple[Tree, Tensor | None, State]:
        """The observations, the mask and the state as `Policy.step` takes them."""
        given = [other for other in others if other is not None]
        observation, mask = self.prepare(observation, *given[: self.takes_mask])
        state = self.policy.start(observation)
        if self.state_sizes:
            parts = iter(given[-1].split(self.state_sizes, 1))
            carry = tree_map(lambda zeros: next(parts).reshape(zeros.shape).to(zeros.dtype), state.carry)
            state = State(state.encoding, carry)
        return observation, mask, state

    def flat_state(self, carry: Tree) -> Tensor:
        parts = [part[..., None].flatten(1) for part in tensors_of(carry)]
        return torch.cat(parts, 1).to(getattr(torch, self.signature.inputs[-1].dtype))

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


class WithoutMask(Standalone):
    """For a policy with memory and no separate mask, whose state is therefore its second argument."""

    def forward(self, observation: Tree, state: Tensor) -> Tree:  # type: ignore[override]
        return super().forward(observation, None, state)


def standalone(policy: Policy[Any]) -> Standalone:
    module = Standalone(policy)
    return WithoutMask(policy) if module.state_sizes and not module.takes_mask else module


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
