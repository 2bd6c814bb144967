"""Running statistics. They change only in `update`, which algorithms call between cycles."""

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.encoders import is_image
from lit_rl.networks.moments import CLIP, Moments, OffsetMoments
from lit_rl.returns import discounted_sum
from lit_rl_datamodules.spaces import Space, Tree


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
