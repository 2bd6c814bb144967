"""The pointer network as a policy, for instances of any size."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl.networks.layers import built_in
from lit_rl.networks.sets.attention import Sizes
from lit_rl.networks.sets.base import AnySizePolicy, Pointer
from lit_rl.networks.sets.pointer import CONSTANT_KEYS, SHAPES, Encoding, Layout, PointerNetwork
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space, Tree, categories
from lit_rl_datamodules.spaces.masks import MASK_KEY


@built_in
class PointerPolicy(AnySizePolicy):
    """Its `encoder` is the `PointerNetwork`."""

    encoder: PointerNetwork

    def __init__(self, observation_space: Space, action_space: Space, sizes: Sizes) -> None:
        network = PointerNetwork(Layout.of(observation_space, action_space), sizes)
        super().__init__(observation_space, action_space, network, Pointer(action_space))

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

    def summarise(self, observation: Tree, mask: Tensor) -> tuple[Tensor, Tensor]:
        """A critic reads the decoder's summary, and the share of the nodes that are legal."""
        constant, changing = self.split(observation)
        logits, summary = self.encoder.decode(self.encode(constant), changing, mask)
        return logits, torch.cat([summary.squeeze(2), mask.to(summary.dtype).mean(1, keepdim=True)], 1)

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
