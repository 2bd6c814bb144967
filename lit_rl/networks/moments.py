"""Running means and variances, which are the same on every rank."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.layers import built_in
from lit_rl_datamodules.spaces.precision import MIN_OFFSET
from lit_rl_datamodules.support.ranks import gather, sum_over_ranks

CLIP = 10.0
EPSILON = 1e-8
MAX_ORIGIN = 2**62


@built_in
class Moments(nn.Module):
    """The mean and variance of every row seen on any rank. Calling it standardises and clips."""

    mean: Tensor
    variance: Tensor
    scale: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("scale", torch.ones(shape))  # kept, because acting would compute it every step
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-CLIP, CLIP)

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        """Merge in [B, ...] rows."""
        self._merge(rows, self.mean)

    def _merge(self, rows: Tensor, running_mean: Tensor) -> None:
        """Update the statistics in place by the pairwise formula of Chan et al. 1979."""
        rows = rows.to(running_mean.dtype)
        added = sum_over_ranks(self.count.new_tensor(len(rows)))
        divisor = added.clamp(min=1)
        mean = sum_over_ranks(rows.sum(0)) / divisor
        # A second pass removes the first one's rounding, which would pass for variance in a constant feature.
        mean += sum_over_ranks((rows - mean).sum(0)) / divisor
        variance = sum_over_ranks((rows - mean).square().sum(0)) / divisor
        self.count += added
        share, shift = added.to(mean.dtype) / self.count.clamp(min=1), mean - running_mean
        self.variance.lerp_(variance, share).add_(shift.square() * (share * (1 - share)))
        running_mean += share * shift
        torch.rsqrt(self.variance + EPSILON, out=self.scale)


@built_in
class OffsetMoments(Moments):
    """Takes a large offset away from float64 and integer values before they are rounded to the model's precision."""

    origin: Tensor | None
    """Whole numbers near the first row, or 0 where it is small. As integers they are exact on any device.

    It becomes None for floats that turn out to have no offset, which saves a subtraction and changes no result.
    """
    remainder: Tensor
    """The mean less the origin."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("origin", torch.zeros(shape, dtype=torch.int64))
        self.register_buffer("remainder", torch.zeros(shape))
        self.register_load_state_dict_pre_hook(_origin_as_saved)  # type: ignore[no-untyped-call]

    def forward(self, values: Tensor) -> Tensor:
        if values.dtype is torch.float32:
            return super().forward(values)
        origin, scale = self.origin, self.scale
        values = values if origin is None else values - origin
        return ((values.to(scale.dtype) - self.remainder) * scale).clamp(-CLIP, CLIP)

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        if self.origin is not None and not self.count and (firsts := gather([*map(_offsets, rows[:1].cpu())])):
            self.origin.copy_(torch.tensor(firsts[0]))
            if rows.is_floating_point() and not self.origin.any():
                self.origin = None
        origin = 0 if self.origin is None else self.origin
        self._merge(rows - origin, self.remainder)
        torch.add(self.remainder, origin, out=self.mean)


def moments_for(space: spaces.Box) -> Moments:
    """Statistics for a Box, with an offset if its type has digits that float32 lacks."""
    return Moments(space.shape) if np.can_cast(space.dtype, np.float32) else OffsetMoments(space.shape)


def _offsets(row: Tensor) -> Any:
    """The whole part of each value that is far from 0, and 0 for the others, as nested lists."""
    size = row.double().abs()
    has_offset = (size >= MIN_OFFSET) & (size < MAX_ORIGIN) & (row.dtype is not torch.float32)
    return torch.where(has_offset, row, 0).long().tolist()


def _origin_as_saved(moments: OffsetMoments, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Have an origin only if the saved statistics do. Those of format 1 lack the remainder too."""
    if (mean := state.get(f"{prefix}mean")) is None:
        return
    state.setdefault(f"{prefix}remainder", mean.clone())
    if f"{prefix}origin" not in state:
        moments.origin = None
    elif moments.origin is None:
        moments.origin = torch.zeros_like(moments.mean, dtype=torch.int64)
