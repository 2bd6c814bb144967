"""Running statistics. They change only in `update`, which algorithms call between cycles."""

from operator import itemgetter
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.encoders import is_image
from lit_rl.networks.groups import group_names
from lit_rl.networks.layers import built_in
from lit_rl.networks.moments import CLIP, Moments, OffsetMoments, moments_for
from lit_rl.returns import discounted_sum
from lit_rl_datamodules.spaces import Space, Tree, tree_map
from lit_rl_datamodules.spaces.team import GROUP_KEY
from lit_rl_datamodules.support.ranks import gather

MAX_RAW = 1e6
"""No built-in network learns from features of this size, nor from any others beside them."""


@built_in
class ObservationNormalizer(nn.Module):
    """Standardises each Box of an observation that is not an image. Other parts pass, floats in the model's type."""

    anchor: Tensor

    def __init__(self, space: Space, enabled: bool = True) -> None:
        super().__init__()
        self.keys = list(space.keys()) if isinstance(space, spaces.Dict) else None
        parts = space.values() if isinstance(space, spaces.Dict) else getattr(space, "spaces", ())
        self.parts = nn.ModuleList(ObservationNormalizer(part, enabled) for part in parts)
        self.box = space if isinstance(space, spaces.Box) and not is_image(space) else None
        """None for what is never standardised."""
        self.moments = moments_for(self.box) if enabled and self.box is not None else None
        self.register_load_state_dict_pre_hook(_enable_if_saved)  # type: ignore[no-untyped-call]
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows the model's dtype
        self.nested, self.groups = space.shape is None, group_names(space)

    def forward(self, observation: Tree) -> Tree:
        if not self.nested:
            moments = self.moments
            if observation.dtype is torch.float64 and not isinstance(moments, OffsetMoments):
                observation = observation.to(self.anchor.dtype)
            return observation if moments is None else moments.forward(observation)
        if self.keys is None:
            return tuple(part(value) for part, value in zip(self.parts, observation, strict=True))
        return {key: part(observation[key]) for key, part in zip(self.keys, self.parts, strict=True)}

    def update(self, observation: Tree) -> None:
        """Merge in a batch of raw observations."""
        if self.moments is not None:
            self.moments.update(observation)
        for part, values in self._parts_with(observation):
            part.update(values)

    def enable_if_huge(self, observation: Tree) -> bool:
        """Standardise from now on each Box in which any rank's batch holds a huge value. Return whether one does."""
        if self.moments is None and self.box is not None and any(gather([bool((observation.abs() >= MAX_RAW).any())])):
            self.enable()
            return True
        enabled = [part.enable_if_huge(values) for part, values in self._parts_with(observation)]
        return any(enabled)

    def enable(self) -> None:
        if self.moments is None and self.box is not None:
            self.moments = moments_for(self.box).to(self.anchor).eval()

    def _parts_with(self, observation: Tree) -> list[tuple[Any, Tree]]:
        keys = self.keys or range(len(self.parts))
        values = {key: observation[key] for key in keys}
        for index, name in enumerate(self.groups):  # The other groups' rows hold nothing under this key.
            values[name] = tree_map(itemgetter(observation[GROUP_KEY] == index), values[name])
        return [*zip(self.parts, values.values(), strict=True)]


def _enable_if_saved(normalizer: ObservationNormalizer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Saved statistics may come from `enable_if_huge`, which the model's arguments do not tell."""
    if f"{prefix}moments.mean" in state:
        normalizer.enable()


@built_in
class RewardNormalizer(nn.Module):
    """Divides rewards by the running deviation of the discounted return, which keeps their signs."""

    def __init__(self) -> None:
        super().__init__()
        self.moments = Moments(())
        self.running: Tensor | None = None
        """[N] The discounted return so far of each episode in progress."""

    def forward(self, reward: Tensor) -> Tensor:
        scaled = reward * self.factor()
        # No reward that the statistics have seen can reach this bound. Replay may draw one before they have, and the
        # first large reward after many zeros would then leave a gradient that Adam never forgets.
        bound = 4 * (self.moments.count.to(scaled.dtype).sqrt() + CLIP)
        return scaled.clamp(-bound, bound)

    def factor(self) -> Tensor:
        # Clipping could make good and bad rewards equal. The scale is limited instead, so that returns which hardly
        # vary come out near CLIP.
        return torch.minimum(self.moments.scale, CLIP / self.moments.mean.abs())

    def update(self, reward: Tensor, done: Tensor, valid: Tensor | None, gamma: float) -> None:
        """Merge in the [T, N] rewards that follow those of the last call."""
        goes_on = (~done if valid is None else ~done & valid).to(reward.dtype)
        reward = reward.clone()
        if self.running is not None:
            reward[0] += gamma * self.running
        returns = discounted_sum(reward.flip(0), gamma * goes_on.roll(1, 0).flip(0)).flip(0)
        self.running = returns[-1] * goes_on[-1]
        self.moments.update(returns.flatten() if valid is None else returns[valid])
