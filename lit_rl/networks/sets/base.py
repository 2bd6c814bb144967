"""What the policies for sets have in common: they serve any size, and their critic reads a summary of the set."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.base import Networks
from lit_rl.networks.heads import Categorical, Density, full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.normalizers import ObservationNormalizer
from lit_rl.networks.policy import Policy
from lit_rl_datamodules.spaces import Space, Tree
from lit_rl_datamodules.spaces.masks import MASK_KEY


@built_in
class Pointer(Categorical):
    """One choice among however many there are, sampled from one uniform number."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.noise_shape = (1,)

    def noise(self, batch: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        return 1 - torch.rand(*batch, 1, generator=generator)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        if noise is None or mask is None:
            return super().sample(outputs, mask, None)
        # This takes the first legal choice at which the running sum reaches the noise, so rounding cannot pick an
        # illegal one.
        running = torch.where(mask, self.logits(outputs, mask).T.softmax(0).cumsum(0).T, 0.0)
        return (running >= noise * running.amax(-1, keepdim=True)).to(running.dtype).argmax(-1)


class AnySizePolicy(Policy[Density], ABC):
    """A policy for sets of any size, whose `encoder` is its whole `network`. It reads observations as they are."""

    is_small = False

    def __init__(self, space: Space, action_space: Space, network: nn.Module, head: Density) -> None:
        super().__init__(space, action_space, ObservationNormalizer(space, enabled=False), network, nn.Identity(), head)

    @abstractmethod
    def summarise(self, observation: Tree, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The head's inputs for [B, ...] whole observations, and the [B, features] that a critic reads."""

    @abstractmethod
    def spaces_for(self, observation: Mapping[str, Any]) -> tuple[Space, Space] | None:
        """The observation and action spaces that have this observation's sizes, or None if its own do."""

    def sized_for(self, observation: Any) -> Policy[Density]:
        if not isinstance(observation, Mapping) or not (both := self.spaces_for(observation)):
            return self
        sized = copy.copy(self)
        sized.use_spaces(*both)
        return sized


@built_in
class SetNetworks(Networks[Density]):
    """A policy for sets and, if there is one, a `critic` of its summary. Calling it gives logits and [B] values."""

    policy: AnySizePolicy

    def __init__(self, policy: AnySizePolicy, critic: nn.Module | None) -> None:
        nn.Module.__init__(self)  # the base class would build a policy of its own
        self.policy, self.critic_keys = policy, []
        self.critic_normalizer = ObservationNormalizer(spaces.Dict())
        self.critic: Any = critic

    def forward(self, observation: Tree) -> tuple[Tensor, Tensor]:
        logits, summary = self.policy.summarise(observation, observation[MASK_KEY] != 0)
        return logits, full_precision(self.critic(summary).squeeze(1))
