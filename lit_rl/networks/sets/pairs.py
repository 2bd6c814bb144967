"""A policy that picks one of `N` things and one of `M` places for it together, whatever their numbers."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.layers import built_in
from lit_rl.networks.sets.attention import Rectifier
from lit_rl.networks.sets.base import AnySizePolicy, Pointer
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space, Tree, categories
from lit_rl_datamodules.spaces.masks import MASK_KEY

PAIR_KEY = "pair_state"


def pair_features(space: Any, action_space: Space) -> tuple[int, int] | None:
    """The features of a pair and of the context, if the spaces suit this policy."""
    if not isinstance(space, spaces.Dict) or set(space) != {PAIR_KEY, "context", MASK_KEY}:
        return None
    sizes, starts = categories(action_space)
    pairs, context = space[PAIR_KEY].shape or (), space["context"].shape or ()
    fits = action_space.shape == (2,) and not any(starts) and list(pairs[:-1]) == list(sizes) and len(context) == 1
    return (pairs[-1], context[0]) if fits and space[MASK_KEY].shape == (sum(sizes),) else None


@built_in
class PairHead(Pointer):
    """One categorical distribution over [B, N, M] logits, so that the second choice depends on the first."""

    def __init__(self, *sizes: int) -> None:
        super().__init__(spaces.MultiDiscrete(list(sizes)))
        self.n_inputs = math.prod(sizes)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        pair = super().sample(outputs.flatten(1), _legal_pairs(mask, outputs), noise)
        return torch.stack([pair // outputs.shape[2], pair % outputs.shape[2]], 1)

    def evaluate(self, outputs: Tensor, mask: Tensor | None, sample: Tensor) -> tuple[Tensor, Tensor]:
        pair = sample[:, 0] * outputs.shape[2] + sample[:, 1]
        return super().evaluate(outputs.flatten(1), _legal_pairs(mask, outputs), pair)


@built_in
class PairNetwork(nn.Module):
    """An MLP for each pair. Its later layers also read the means of the pair's row, its column and all legal pairs."""

    def __init__(self, features: int, context: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.context, self.rectify = nn.Linear(context, widths[0]), Rectifier()
        self.first, self.last = nn.Linear(features, widths[0], bias=False), nn.Linear(widths[-1], 1, bias=False)
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(*sizes, bias=part == 3) for part in range(4)) for sizes in pairwise(widths)
        )

    def forward(self, observation: Mapping[str, Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
        """[B, N, M] logits, which are not yet masked, and a [B, width] summary."""
        pairs = observation[PAIR_KEY]
        hidden = self.rectify(self.first(pairs) + self.context(observation["context"])[:, None, None])
        rows, columns = (part.to(pairs.dtype) for part in mask.split(list(pairs.shape[1:3]), 1))
        rows, columns = ((part / part.sum(1, keepdim=True).clamp(min=1))[..., None] for part in (rows, columns))
        for layer in self.layers:
            own, of_row, of_column, of_all = layer.children()
            row, column = (hidden * columns.unsqueeze(1)).sum(2), (hidden * rows.unsqueeze(2)).sum(1)
            row = of_row(row) + of_all((row * rows).sum(1, keepdim=True))
            hidden = self.rectify(own(hidden) + row.unsqueeze(2) + of_column(column).unsqueeze(1))
        summary = ((hidden * columns.unsqueeze(1)).sum(2) * rows).sum(1)
        return (hidden * self.last.weight[0]).sum(3), summary


@built_in
class PairPolicy(AnySizePolicy):
    """Its `encoder` is the `PairNetwork`."""

    def __init__(self, space: Any, action_space: Space, widths: Sequence[int]) -> None:
        if not widths:
            raise InputError("The policy over pairs needs at least one hidden layer in `net_arch`.")
        *sizes, features = space[PAIR_KEY].shape
        (context,) = space["context"].shape
        super().__init__(space, action_space, PairNetwork(features, context, widths), PairHead(*sizes))
        self.n_features = widths[-1] + context
        """Of what `summarise` gives a critic."""

    def serves(self, observation_space: Space, action_space: Space) -> bool:
        own = pair_features(self.observation_space, self.action_space)
        return pair_features(observation_space, action_space) == own

    def outputs(self, encoding: Tree, observation: Tree, mask: Tensor | None) -> Tensor:
        logits: Tensor = self.encoder(self.rounded(observation), mask)[0]
        return logits

    def summarise(self, observation: Tree, mask: Tensor) -> tuple[Tensor, Tensor]:
        logits, summary = self.encoder(observation, mask)
        return logits, torch.cat([summary, observation["context"]], 1)

    def spaces_for(self, observation: Mapping[str, Any]) -> tuple[Space, Space] | None:
        space: Any = self.observation_space
        sizes = np.shape(observation.get(PAIR_KEY, ()))[-3:-1]
        if len(sizes) < 2 or not all(sizes) or sizes == space[PAIR_KEY].shape[:2]:
            return None
        pairs = spaces.Box(-np.inf, np.inf, (*sizes, space[PAIR_KEY].shape[2]))
        parts = {**space, PAIR_KEY: pairs, MASK_KEY: spaces.MultiBinary(sum(sizes))}
        return spaces.Dict([*parts.items()]), spaces.MultiDiscrete(list(sizes))


def _legal_pairs(mask: Tensor | None, outputs: Tensor) -> Tensor:
    """[B, N * M] flags from a [B, N + M] mask."""
    assert mask is not None
    return (mask[:, : outputs.shape[1], None] & mask[:, None, outputs.shape[1] :]).flatten(1)
