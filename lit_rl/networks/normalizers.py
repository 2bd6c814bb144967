"""Running statistics. They change only in `update`, which algorithms call between cycles."""

from collections.abc import Iterable

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.encoders import is_image
from lit_rl.returns import discounted_sum
from lit_rl_datamodules.ranks import sum_over_ranks
from lit_rl_datamodules.spaces import Space, Tree

CLIP = 10.0
EPSILON = 1e-8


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
        """Merge in [B, ...] rows (Chan et al. 1979)."""
        rows = rows.to(self.mean.dtype)
        added = sum_over_ranks(self.count.new_tensor(len(rows)))
        divisor = added.clamp(min=1)
        mean = sum_over_ranks(rows.sum(0)) / divisor
        # A second pass removes the first one's rounding, which would pass for variance in a constant feature.
        mean += sum_over_ranks((rows - mean).sum(0)) / divisor
        variance = sum_over_ranks((rows - mean).square().sum(0)) / divisor
        self.count += added
        share, shift = added.to(mean.dtype) / self.count.clamp(min=1), mean - self.mean
        self.variance.lerp_(variance, share).add_(shift.square() * (share * (1 - share)))
        self.mean += share * shift
        torch.rsqrt(self.variance + EPSILON, out=self.scale)


class ObservationNormalizer(nn.Module):
    """Standardises each Box of an observation that is not an image. Other parts pass through."""

    def __init__(self, space: Space, enabled: bool = True) -> None:
        super().__init__()
        self.keys = list(space.keys()) if isinstance(space, spaces.Dict) else None
        parts = space.values() if isinstance(space, spaces.Dict) else getattr(space, "spaces", ())
        self.parts = nn.ModuleList(ObservationNormalizer(part, enabled) for part in parts)
        applies = enabled and isinstance(space, spaces.Box) and not is_image(space)
        self.moments = Moments(space.shape or ()) if applies else None
        self.nested = space.shape is None

    def forward(self, observation: Tree) -> Tree:
        if not self.nested:
            moments = self.moments
            return observation if moments is None else moments.forward(observation)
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
        return reward * torch.minimum(self.moments.scale, CLIP / self.moments.mean.abs())

    def update(self, reward: Tensor, done: Tensor, valid: Tensor | None, gamma: float) -> None:
        """Merge in the [T, N] rewards that follow those of the last call."""
        goes_on = (~done if valid is None else ~done & valid).to(reward.dtype)
        reward = reward.clone()
        if self.running is not None:
            reward[0] += gamma * self.running
        returns = discounted_sum(reward.flip(0), gamma * goes_on.roll(1, 0).flip(0)).flip(0)
        self.running = returns[-1] * goes_on[-1]
        self.moments.update(returns.flatten() if valid is None else returns[valid])


def _tracking_layers(network: nn.Module) -> list[nn.Module]:
    """The unfrozen layers that keep running statistics."""
    return [layer for layer in network.modules() if getattr(layer, "track_running_stats", False) and not frozen(layer)]


def frozen(layer: nn.Module) -> bool:
    return not all(parameter.requires_grad for parameter in layer.parameters())


@torch.no_grad()
def update_batch_norm(network: nn.Module, batches: Iterable[Tree]) -> None:
    """Show `batches` to the layers that keep running statistics."""
    if not (layers := _tracking_layers(network)):
        return
    for layer in layers:
        layer.train()
    for batch in batches:
        network(batch)
    for layer in layers:
        layer.eval()
    average_batch_norm(network)


@torch.no_grad()
def average_batch_norm(network: nn.Module) -> None:
    """Give every rank the mean of all ranks' running statistics."""
    for layer in network.modules():
        if getattr(layer, "track_running_stats", False):
            for buffer in filter(torch.is_floating_point, layer.buffers()):
                sum_over_ranks(buffer).div_(sum_over_ranks(buffer.new_ones(())))
