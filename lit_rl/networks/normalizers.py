"""Running statistics. They change only in `update`, which algorithms call between cycles."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.encoders import is_image
from lit_rl.networks.modes import average_batch_norm as average_batch_norm
from lit_rl.networks.modes import update_batch_norm as update_batch_norm
from lit_rl.returns import discounted_sum
from lit_rl_datamodules.precision import MIN_OFFSET
from lit_rl_datamodules.ranks import gather, sum_over_ranks
from lit_rl_datamodules.spaces import Space, Tree

CLIP = 10.0
EPSILON = 1e-8
MAX_ORIGIN = 2**62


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
        """Chan et al. 1979."""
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


class OffsetMoments(Moments):
    """Takes a large offset away from float64 and integer values before they are rounded to the model's precision."""

    origin: Tensor
    """Whole numbers near the first row, or 0 where it is small. As integers they are exact on any device."""
    remainder: Tensor
    """The mean less the origin."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("origin", torch.zeros(shape, dtype=torch.int64))
        self.register_buffer("remainder", torch.zeros(shape))
        self.register_load_state_dict_pre_hook(_add_origin)  # type: ignore[no-untyped-call]

    def forward(self, values: Tensor) -> Tensor:
        if values.dtype is torch.float32:
            return ((values - self.mean) * self.scale).clamp(-CLIP, CLIP)
        scale = self.scale
        return (((values - self.origin).to(scale.dtype) - self.remainder) * scale).clamp(-CLIP, CLIP)

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        if not self.count and (firsts := gather([_offsets(row.cpu()) for row in rows[:1]])):
            self.origin.copy_(torch.tensor(firsts[0]))
        self._merge(rows - self.origin, self.remainder)
        torch.add(self.remainder, self.origin, out=self.mean)


def _offsets(row: Tensor) -> Any:
    size = row.double().abs()
    has_offset = (size >= MIN_OFFSET) & (size < MAX_ORIGIN) & (row.dtype in (torch.float64, torch.int64))
    return torch.where(has_offset, row, 0).long().tolist()


def _add_origin(moments: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Migrate statistics that were saved without an origin."""
    if (mean := state.get(f"{prefix}mean")) is not None:
        state.setdefault(f"{prefix}origin", torch.zeros_like(mean, dtype=torch.int64))
        state.setdefault(f"{prefix}remainder", mean.clone())


class ObservationNormalizer(nn.Module):
    """Standardises each Box of an observation that is not an image. Other parts pass, floats in the model's type."""

    anchor: Tensor

    def __init__(self, space: Space, enabled: bool = True) -> None:
        super().__init__()
        self.keys = list(space.keys()) if isinstance(space, spaces.Dict) else None
        parts = space.values() if isinstance(space, spaces.Dict) else getattr(space, "spaces", ())
        self.parts = nn.ModuleList(ObservationNormalizer(part, enabled) for part in parts)
        applies = enabled and isinstance(space, spaces.Box) and not is_image(space)
        self.moments = OffsetMoments(space.shape or ()) if applies else None
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows the model's dtype
        self.nested = space.shape is None

    def forward(self, observation: Tree) -> Tree:
        if not self.nested:
            if (moments := self.moments) is not None:
                return moments.forward(observation)
            return observation.to(self.anchor.dtype) if observation.dtype is torch.float64 else observation
        if self.keys is None:
            return tuple(part(value) for part, value in zip(self.parts, observation, strict=True))
        return {key: part(observation[key]) for key, part in zip(self.keys, self.parts, strict=True)}

    def update(self, observation: Tree) -> None:
        """Merge in a batch of raw observations."""
        if self.moments is not None:
            self.moments.update(observation)
        for key, part in zip(self.keys or range(len(self.parts)), self.parts, strict=True):
            assert isinstance(part, ObservationNormalizer)
            part.update(observation[key])


class RewardNormalizer(nn.Module):
    """Divides rewards by the running deviation of the discounted return, which keeps their signs."""

    def __init__(self) -> None:
        super().__init__()
        self.moments = Moments(())
        self.running: Tensor | None = None
        """[N] The discounted return so far of each episode in progress."""

    def forward(self, reward: Tensor) -> Tensor:
        # No clipping, which could make good and bad rewards equal. Returns that hardly vary stay near CLIP.
        moments = self.moments
        scaled = reward * torch.minimum(moments.scale, CLIP / moments.mean.abs())
        # No reward that the statistics have seen can reach this bound. Replay may draw one before they have, and the
        # first large reward after many zeros would then leave a gradient that Adam never forgets.
        bound = 4 * (moments.count.to(scaled.dtype).sqrt() + CLIP)
        return scaled.clamp(-bound, bound)

    def update(self, reward: Tensor, done: Tensor, valid: Tensor | None, gamma: float) -> None:
        """Merge in the [T, N] rewards that follow those of the last call."""
        goes_on = (~done if valid is None else ~done & valid).to(reward.dtype)
        reward = reward.clone()
        if self.running is not None:
            reward[0] += gamma * self.running
        returns = discounted_sum(reward.flip(0), gamma * goes_on.roll(1, 0).flip(0)).flip(0)
        self.running = returns[-1] * goes_on[-1]
        self.moments.update(returns.flatten() if valid is None else returns[valid])
