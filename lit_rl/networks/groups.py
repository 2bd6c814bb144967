"""Separate weights for each group of agents, inside networks that read all rows as one batch.

Every group's layers compute every row, and each row keeps its own group's result. Shapes then never change.
"""

from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional as F

from lit_rl.networks.layers import built_in
from lit_rl_datamodules.spaces import Space, Tree
from lit_rl_datamodules.spaces.team import GROUP_KEY


def group_names(space: Space) -> list[str]:
    """The keys of the groups in a `Team`'s observations. There are none unless it has several."""
    if not (isinstance(space, spaces.Dict) and [*space][:1] == [GROUP_KEY]):
        return []
    count = space[GROUP_KEY]
    return [*space][1 : 1 + int(count.n)] if isinstance(count, spaces.Discrete) else []


@built_in
class Part(nn.Module):
    """Lets an encoder read one key of a Dict."""

    def __init__(self, key: str, encoder: nn.Module) -> None:
        super().__init__()
        self.key, self.encoder = key, encoder

    def forward(self, observation: Tree) -> Tensor:
        features: Tensor = self.encoder(observation[self.key])
        return features


@built_in
class GroupEncoder(nn.Module):
    """Features that begin with the one-hot code of the row's group, go on with its own, and end with the `others`.

    Args:
        own: For each group, an encoder of the whole observation and the number of its features.
        others: The same for each further key, such as the environment's state.
    """

    def __init__(self, own: Sequence[tuple[nn.Module, int]], others: Sequence[tuple[nn.Module, int]]) -> None:
        super().__init__()
        self.own, self.others = (nn.ModuleList(encoder for encoder, _ in pairs) for pairs in (own, others))
        self.width = max(width for _, width in own)
        self.n_features = len(own) + self.width + sum(width for _, width in others)

    def forward(self, observation: Tree) -> Tensor:
        each = [encoder(observation) for encoder in self.own]
        padded = torch.stack([F.pad(features, (0, self.width - features.shape[1])) for features in each], 1)
        is_own = observation[GROUP_KEY][:, None] == torch.arange(len(each), device=padded.device)
        own = torch.where(is_own[:, :, None], padded, 0).sum(1)
        return torch.cat([is_own.to(own.dtype), own, *(encoder(observation) for encoder in self.others)], 1)


@built_in
class PerGroup(nn.ModuleList):
    """One stack of layers for each group, on features that begin with the group's one-hot code."""

    def forward(self, features: Tensor) -> Tensor:
        each = torch.stack([layers(features) for layers in self], 1)
        return torch.where(features[:, : len(self), None] > 0, each, 0).sum(1)
