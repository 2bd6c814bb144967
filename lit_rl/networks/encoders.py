"""Encoders: from a batch of observations to [B, features]."""

import math
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.layers import built_in
from lit_rl.networks.mlp import HIDDEN_GAIN, initialise
from lit_rl.networks.moments import Moments
from lit_rl_datamodules.spaces import Leaf, Space, Tree, categories, is_float, leaves, nest, storage_dtype
from lit_rl_datamodules.support.ranks import gather

NATURE_CNN = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
"""Channels, kernel, stride and padding of each layer (Mnih et al. 2015)."""
NATURE_MIN_SIDE = 36
SMALL_CNN = ((16, 3, 1, 1), (32, 3, 2, 1))
GRID_MAX_SIDE = 16
DIM_SHARE = 0.25
"""Images whose pixels all stay within this share of the space's upper bound are dim: they hold codes for
kinds of cell, or are in another unit than the bound."""
CODE_RANGE = 4.0
"""What the brightest pixel of dim images is scaled to, so that neighbouring codes differ enough to be told apart."""
SCALE_ROWS = 10_000
"""After this many images a CNN's scale stays, since a change would undo what it has learned."""


def default_encoder(space: Space, orthogonal: bool, grids: bool, path: tuple[Any, ...] = ()) -> nn.Module:
    """A CNN for each image, one-hot codes for discrete parts, and all else flattened.

    Without `grids`, a small grid gets a CNN like other images. `path` leads to `space` from the whole observation.
    """
    if space.shape is None:
        return Concatenate(space, orthogonal, grids)
    if grids and is_grid(space):
        return Grid(Leaf(path, space, space.shape))
    if is_image(space):
        assert isinstance(space, spaces.Box)
        return CNN(space, 256 if path else 512, orthogonal, path)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return OneHot(space)
    return nn.Identity() if len(space.shape) == 1 and is_float(space) else Flatten()


def is_image(space: Space) -> bool:
    """Whether `space` is bytes with 2 to 4 axes, or floats from 0 to 1 or 255 with 3 axes and room for a CNN."""
    if not isinstance(space, spaces.Box):
        return False
    if space.dtype == np.uint8 and len(space.shape) in (3, 4):
        return True
    large = len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= NATURE_MIN_SIDE
    unit = len(space.shape) == 3 and is_float(space) and (space.low == 0).all() and np.isin(space.high, (1, 255)).all()
    return bool(large and (space.dtype == np.uint8 or unit))


def is_grid(space: Space) -> bool:
    """Whether `space` is a small image of several numbers for each cell, which an MLP learns far sooner than a CNN."""
    if not (is_image(space) and space.shape):
        return False
    sides = _sides(space.shape)
    return max(sides) <= GRID_MAX_SIDE and math.prod(space.shape) > math.prod(sides)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1] < shape[-3]


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if _has_channels_last(shape) else shape[-2:]


def example(space: Space, rows: int, dtype: torch.dtype) -> Tree:
    """A batch of valid observations, to try a network on."""
    parts = []
    for leaf in leaves(space):
        part = torch.zeros(rows, *leaf.shape, dtype=storage_dtype(leaf.space, dtype))
        if starts := categories(leaf.space)[1]:
            part += torch.tensor(starts).view(leaf.shape)
        parts.append(part)
    return nest(space, parts)


def _rows(values: Tensor) -> Tensor:
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))  # -1 would be ambiguous in an empty batch


@built_in
class Flatten(nn.Module):
    """From [B, ...] values of any type to [B, features] in the model's precision."""

    one: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("one", torch.ones(()), persistent=False)  # follows the model's dtype

    def forward(self, values: Tensor) -> Tensor:
        return _rows(values).to(self.one.dtype)


@built_in
class OneHot(Flatten):
    """From the [B, ...] members of a discrete space to the one-hot codes of their components, side by side."""

    offsets: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        sizes, starts = categories(space)
        self.width = sum(sizes)
        offsets = torch.tensor([0, *accumulate(sizes[:-1])]) - torch.tensor(starts)
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        indices = _rows(values) + self.offsets
        return self.one.new_zeros(values.shape[0], self.width).scatter(1, indices, 1.0)


@built_in
class Grid(Flatten):
    """Standardises each number of a grid, be it a code or a pixel, and flattens them."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.leaf, self.moments = leaf, Moments((math.prod(leaf.shape),))

    def forward(self, values: Tensor) -> Tensor:
        return self.moments.forward(super().forward(values))

    def update(self, observation: Tree) -> None:
        """Merge in a batch of whole raw observations."""
        self.moments.update(_rows(self.leaf.of(observation)))


@built_in
class CNN(nn.Module):
    """Reads [H, W], [C, H, W] or [H, W, C] images, or a stack of them along one more leading axis.

    The channels are on the shorter of the two outer axes. Pixels are divided by the space's upper bound, unless
    the first that `update` sees are all far below it.
    """

    scale: Tensor
    brightest: Tensor
    count: Tensor

    def __init__(self, space: spaces.Box, n_features: int, orthogonal: bool, path: tuple[Any, ...] = ()) -> None:
        super().__init__()
        self.leaf, self.bound = Leaf(path, space, space.shape), max(float(space.high.max()), 1.0)
        self.register_buffer("brightest", torch.zeros(()))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_load_state_dict_pre_hook(_add_brightest)  # type: ignore[no-untyped-call]
        shape = space.shape
        self.channels_last, self.sides = _has_channels_last(shape), _sides(shape)
        self.register_buffer("scale", torch.tensor(1 / self.bound))
        self.channels = math.prod(shape) // math.prod(self.sides)
        channels, sides = self.channels, self.sides
        gain = HIDDEN_GAIN if orthogonal else None
        self.layers = nn.Sequential()
        for width, kernel, stride, padding in NATURE_CNN if min(sides) >= NATURE_MIN_SIDE else SMALL_CNN:
            self.layers.extend([initialise(nn.Conv2d(channels, width, kernel, stride, padding), gain), nn.ReLU()])
            channels, sides = width, tuple((side + 2 * padding - kernel) // stride + 1 for side in sides)
        output = initialise(nn.Linear(channels * math.prod(sides), n_features), gain)
        self.layers.extend([nn.Flatten(), output, nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        if self.channels_last:
            images = images.movedim(-1, -3)
        # Convolutions are faster with the channels last in memory, and bytes are cheap to reorder.
        images = images.reshape(images.shape[0], self.channels, *self.sides).contiguous(
            memory_format=torch.channels_last
        )
        features: Tensor = self.layers(images.to(self.scale.dtype, copy=True).mul_(self.scale))
        return features

    @property
    def adapts(self) -> bool:
        """Whether `update` may still change the scale."""
        return float(self.brightest) <= DIM_SHARE * self.bound and int(self.count) < SCALE_ROWS

    def update(self, observation: Tree) -> None:
        """Fit the scale to the largest pixel that any rank has seen, with this batch of whole raw observations."""
        if self.adapts:
            images = self.leaf.of(observation)
            brightest = max(gather([float(self.brightest), float(images.max()) if len(images) else 0.0]))
            self.brightest.fill_(brightest)
            self.count += sum(gather([len(images)]))
            self.scale.fill_(CODE_RANGE / brightest if 0 < brightest <= DIM_SHARE * self.bound else 1 / self.bound)


def _add_brightest(cnn: CNN, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Migrate weights that were trained with a fixed scale, which they keep."""
    if f"{prefix}scale" in state:
        state.setdefault(f"{prefix}brightest", torch.tensor(cnn.bound))
        state.setdefault(f"{prefix}count", torch.tensor(SCALE_ROWS))


@built_in
class Concatenate(nn.Module):
    """Encodes each part of a Dict or Tuple on its own and joins the features."""

    def __init__(self, space: Space, orthogonal: bool, grids: bool) -> None:
        super().__init__()
        self.leaves = leaves(space)
        self.parts = nn.ModuleList(default_encoder(leaf.space, orthogonal, grids, leaf.path) for leaf in self.leaves)

    def forward(self, observation: Tree) -> Tensor:
        return torch.cat([part(leaf.of(observation)) for leaf, part in zip(self.leaves, self.parts, strict=True)], 1)
