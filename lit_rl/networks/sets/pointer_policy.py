"""The pointer network as a policy, for instances of any size."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.base import Networks
from lit_rl.networks.heads import Categorical, Density, full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.mlp import MLP
from lit_rl.networks.normalizers import ObservationNormalizer
from lit_rl.networks.policy import Policy
from lit_rl.networks.sets.attention import Sizes
from lit_rl.networks.sets.pointer import CONSTANT_KEYS, SHAPES, Encoding, Layout, PointerNetwork
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space, Tree, categories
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
        # The first legal choice at which the running sum reaches the noise. No rounding can pick an illegal one.
        running = torch.where(mask, self.logits(outputs, mask).T.softmax(0).cumsum(0).T, 0.0)
        return (running >= noise * running.amax(-1, keepdim=True)).to(running.dtype).argmax(-1)


class AnySizePolicy(Policy[Density], ABC):
    """A policy for sets of any size. Observations are read as they are, without a normaliser."""

    is_small = False

    @abstractmethod
    def spaces_for(self, observation: Mapping[str, Any]) -> tuple[Space, Space] | None:
        """The spaces that have this observation's sizes, unless its own do."""

    def sized_for(self, observation: Any) -> Policy[Density]:
        if not isinstance(observation, Mapping) or not (both := self.spaces_for(observation)):
            return self
        sized = copy.copy(self)
        sized.use_spaces(*both)
        return sized


@built_in
class PointerPolicy(AnySizePolicy):
    """Its `encoder` is the `PointerNetwork`."""

    encoder: PointerNetwork

    def __init__(self, observation_space: Space, action_space: Space, sizes: Sizes) -> None:
        network = PointerNetwork(Layout.of(observation_space, action_space), sizes)
        normalizer = ObservationNormalizer(observation_space, enabled=False)
        super().__init__(observation_space, action_space, normalizer, network, nn.Identity(), Pointer(action_space))

    def serves(self, observation_space: Space, action_space: Space) -> bool:
        with suppress(InputError):
            same_layout = Layout.of(observation_space, action_space) == self.encoder.layout
            return same_layout and categories(action_space)[1] == categories(self.action_space)[1]
        return False

    def split(self, observation: Tree) -> tuple[Tree, Tree]:
        constant = {key: part for key, part in observation.items() if key in CONSTANT_KEYS}
        return constant, {key: part for key, part in observation.items() if key not in (*CONSTANT_KEYS, MASK_KEY)}

    def encode(self, constant: Tree) -> Encoding:
        return self.encoder.encode(self.rounded(constant))

    def outputs(self, encoding: Tree, observation: Tree, mask: Tensor | None) -> Tensor:
        assert mask is not None
        return self.encoder.decode(encoding, self.rounded(self.split(observation)[1]), mask)[0]

    def spaces_for(self, observation: Mapping[str, Any]) -> tuple[Space, Space] | None:
        space: Any = self.observation_space
        own, counts = {}, {}
        for key in {"nodes", "agents"} & space.keys():
            axis, shape = SHAPES[key][0], np.shape(observation.get(key, ()))
            own[axis] = space[key].shape[0]
            counts[axis] = shape[-2] if len(shape) > 1 and shape[-2] else own[axis]
        if counts == own:
            return None
        parts = [(key, _resized(key, part, counts)) for key, part in space.items()]
        return spaces.Dict(parts), spaces.Discrete(counts["N"], start=categories(self.action_space)[1][0])


def _resized(key: str, space: Any, counts: Mapping[str, int]) -> Space:
    if key == "agent":
        return spaces.Discrete(counts["M"])
    if key == "focus":
        return spaces.MultiDiscrete([counts["N"]] * space.shape[0])
    if key == MASK_KEY:
        return spaces.MultiBinary(counts["N"])
    return spaces.Box(-np.inf, np.inf, [counts.get(axis, n) for axis, n in zip(SHAPES[key], space.shape, strict=True)])


@built_in
class PointerNetworks(Networks[Density]):
    """The pointer policy, and for PPO a value function of its decoder's summary."""

    policy: PointerPolicy

    def __init__(self, space: Space, action_space: Space, sizes: Sizes, critic: bool) -> None:
        nn.Module.__init__(self)
        self.policy, self.critic_keys = PointerPolicy(space, action_space, sizes), []
        self.critic_normalizer = ObservationNormalizer(spaces.Dict())
        if critic:
            self.critic = MLP(sizes.width + 1, [sizes.width], nn.ReLU, 1)

    def forward(self, observation: Tree) -> tuple[Tensor, Tensor]:
        """[B, N] logits and [B] values."""
        (constant, changing), mask = self.policy.split(observation), observation[MASK_KEY] != 0
        logits, summary = self.policy.encoder.decode(self.policy.encode(constant), changing, mask)
        legal = mask.to(summary.dtype).mean(1, keepdim=True)
        return logits, full_precision(self.critic(torch.cat([summary.squeeze(2), legal], 1)).squeeze(1))
