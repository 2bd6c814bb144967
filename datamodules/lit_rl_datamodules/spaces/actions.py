"""Between the flat tensors that networks work with and the actions that an environment takes.

There is one codec for each kind of simple space. It alone knows the space's shape, bounds and first values.
"""

import math
from abc import ABC, abstractmethod

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl_datamodules.spaces import Space, Tree, categories, is_float

UNBOUNDED = 1e9
"""Bounds from this size on are stand-ins for infinity."""


class ActionCodec(nn.Module, ABC):
    """A module, so that its tensors follow the policy's device and precision. None of them is saved."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.shape = space.shape or ()
        self.size = math.prod(self.shape)
        """The number of components of an action."""

    @abstractmethod
    def decode(self, flat: Tensor) -> Tree:
        """From [..., size] flat values to the [..., *shape] actions that they stand for."""

    @abstractmethod
    def encode(self, action: Tree) -> Tensor:
        """The inverse of `decode`, for [B, ...] actions."""


class ChoiceCodec(ActionCodec):
    """For Discrete, MultiDiscrete and MultiBinary. A flat value is an index from 0, and a Discrete has no last axis."""

    start: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.choices, starts = categories(space)
        """How many choices each component has. Masks and logits list them in this order."""
        self._shifts = any(starts)
        self.register_buffer("start", torch.tensor(starts).view(self.shape), persistent=False)

    def decode(self, flat: Tensor) -> Tensor:
        if len(self.shape) > 1:
            flat = flat.unflatten(-1, self.shape)
        return flat + self.start if self._shifts else flat

    def encode(self, action: Tensor) -> Tensor:
        flat = action.long() - self.start
        return flat.flatten(-len(self.shape)) if self.shape else flat


class BoxCodec(ActionCodec):
    """Where a component has both bounds, -1 and 1 stand for them, so that exploration scales with its range.

    Actions are clipped to the bounds, and rounded if the Box holds integers.
    """

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        low, high = (torch.tensor(bound.ravel(), dtype=torch.float64) for bound in (space.low, space.high))
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        self.is_bounded = bool(bounded.all())
        """Whether every component has both bounds."""
        buffers = {
            "centre": torch.where(bounded, (high + low) / 2, 0.0),
            "radius": torch.where(bounded, (high - low) / 2, 1.0),
            "low": _round_towards(low, high),
            "high": _round_towards(high, low),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values.to(torch.get_default_dtype()), persistent=False)
        self._rescales, self._rounds = bool(self.centre.any() or (self.radius != 1).any()), not is_float(space)

    def decode(self, flat: Tensor) -> Tensor:
        action = torch.addcmul(self.centre, self.radius, flat) if self._rescales else flat
        action = action.clamp(self.low, self.high)
        if self._rounds:
            action = action.round().long()
        return action if len(self.shape) == 1 else action.reshape(action.shape[:-1] + self.shape)

    def encode(self, action: Tensor) -> Tensor:
        flat = action.reshape(len(action), self.size).to(self.centre.dtype)
        return (flat - self.centre) / torch.where(self.radius > 0, self.radius, 1.0)

    def excess(self, flat: Tensor) -> Tensor:
        """How much `decode` clips away, in the units of `flat`."""
        action = torch.addcmul(self.centre, self.radius, flat)
        return (action - action.clamp(self.low, self.high)) / torch.where(self.radius > 0, self.radius, 1.0)


def _round_towards(bound: Tensor, other: Tensor) -> Tensor:
    """A float64 bound as float32, rounded inwards so that a clipped action is never outside the space."""
    rounded = bound.float()
    outside = (rounded - bound) * (other - bound).sign() < 0
    return torch.where(outside, rounded.nextafter(other.float()), rounded)
