"""Mixed actions: `Dict` and `Tuple` spaces, whose members are nested as observations are."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_rl_datamodules.spaces import Leaf, Space, Tree, leaves, nest
from lit_rl_datamodules.spaces.actions import ActionCodec, BoxCodec, ChoiceCodec
from lit_rl_datamodules.support.arrays import Array, on_host


def is_mixed(space: Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def member_of(leaf: Leaf, batch: Array, row: int) -> Array:
    """One row of a part of actions. Inside a mixed space, a Box without axes wants an array, and not a number."""
    return batch[row, ...] if leaf.path and isinstance(leaf.space, spaces.Box) else batch[row]


class MixedCodec(ActionCodec):
    """A flat value has the indices of all discrete parts, as floats, and then the components of all Boxes."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.space, self.leaves = space, leaves(space, kind="action")
        each = [leaf.space for leaf in self.leaves]
        codecs = [BoxCodec(part) if isinstance(part, spaces.Box) else ChoiceCodec(part) for part in each]
        self.parts: Any = nn.ModuleList(codecs)
        self._order = sorted(range(len(codecs)), key=lambda index: isinstance(codecs[index], BoxCodec))
        self._sizes = [codecs[index].size for index in self._order]
        self.size = sum(self._sizes)

    def decode(self, flat: Tensor) -> Tree:
        pieces, actions = flat.split(self._sizes, -1), []
        for index, codec in enumerate(self.parts):
            piece = pieces[self._order.index(index)]
            if isinstance(codec, ChoiceCodec):
                piece = piece.long() if codec.shape else piece.long()[..., 0]
            actions.append(codec.decode(piece))
        return nest(self.space, actions)

    def encode(self, action: Tree) -> Tensor:
        pieces = [self.parts[index].encode(self.leaves[index].of(action)) for index in self._order]
        return torch.cat([piece.reshape(len(piece), -1) for piece in pieces], 1)


class HostActions:
    """The actions of `N` environments as one NumPy array, which can be cut into rows, sent and recorded.

    For a simple space it is the batch as it is. Mixed actions lie side by side in float64, which rounds none of them.
    """

    def __init__(self, space: Space) -> None:
        self._space, self._leaves, self._is_mixed = space, leaves(space, kind="action"), is_mixed(space)
        self._spans = [*pairwise(accumulate((math.prod(leaf.shape) for leaf in self._leaves), initial=0))]
        self.shape = (self._spans[-1][1],) if self._is_mixed else self._leaves[0].shape
        """Of one row."""
        self.dtype = np.dtype(np.float64 if self._is_mixed else space.dtype)

    def batch(self, actions: Tree) -> NDArray[Any]:
        """A new array, from a policy's [N, ...] actions or from rows of such an array."""
        if not self._is_mixed or isinstance(actions, np.ndarray):
            return on_host(actions, self.dtype)
        parts = [on_host(leaf.of(actions), self.dtype) for leaf in self._leaves]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], 1)

    def members(self, batch: NDArray[Any]) -> Sequence[Any] | NDArray[Any]:
        """For each row, a member of the space."""
        if not self._is_mixed:
            return batch
        pairs = [*zip(self._leaves, self._parts(batch), strict=True)]
        return [nest(self._space, (member_of(leaf, part, row) for leaf, part in pairs)) for row in range(len(batch))]

    def nested(self, batch: NDArray[Any]) -> Tree:
        """[N, ...] arrays that are nested as the space is, which is what a vector environment takes."""
        return nest(self._space, self._parts(batch)) if self._is_mixed else batch

    def _parts(self, batch: NDArray[Any]) -> list[NDArray[Any]]:
        pairs = zip(self._leaves, self._spans, strict=True)
        return [batch[:, a:b].reshape(len(batch), *leaf.shape).astype(leaf.space.dtype) for leaf, (a, b) in pairs]
