"""Several action-value functions that share nothing, and are computed together."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_rl.networks.architecture import Architecture
from lit_rl.networks.heads import full_precision
from lit_rl_datamodules.spaces import Space, Tree


class Critics(nn.Module):
    """Maps normalised observations and [B, A] actions from -1 to 1 to [n_critics, B] values."""

    def __init__(self, space: Space, n_actions: int, n_critics: int, design: Architecture) -> None:
        super().__init__()
        self.layers: nn.Module | None = None
        if design.critic:
            action = torch.zeros(2, n_actions)
            made = [design.make(design.critic, space, n_actions) for _ in range(n_critics)]
            self.members = nn.ModuleList(design.checked("critic", one, space, [(), (1,)], action) for one in made)
        else:
            encoders, widths = zip(*(design.make_encoder(space) for _ in range(n_critics)), strict=True)
            self.members = nn.ModuleList(encoders)
            mlps = [design.make_layers("qf", space, width + n_actions, 1) for width in widths]
            self.layers = nn.Sequential(*map(_stacked, zip(*mlps, strict=True)))

    def forward(self, observation: Tree, action: Tensor, count: int | None = None) -> Tensor:
        """With `count`, only that many of the critics are computed."""
        members = list(self.members)[:count]
        if self.layers is None:
            return full_precision(torch.stack([member(observation, action).reshape(-1) for member in members]))
        inputs = torch.stack([torch.cat([encoder(observation), action], 1) for encoder in members])
        return full_precision(self.layers(inputs).squeeze(-1))


def _stacked(layers: Sequence[nn.Module]) -> nn.Module:
    """One layer that applies `layers[i]` to row `i` of [n, B, width] inputs, for n up to `len(layers)`."""
    if isinstance(layers[0], nn.Linear):
        return StackedLinear(layers)
    if isinstance(layers[0], nn.LayerNorm):
        return StackedLayerNorm(layers)
    return Separate(layers) if layers[0].state_dict() else layers[0]


class Stacked(nn.Module):
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        weights, biases = ([layer.get_parameter(name).detach() for layer in layers] for name in ("weight", "bias"))
        self.weight = nn.Parameter(torch.stack([weight.t() for weight in weights]))
        self.bias = nn.Parameter(torch.stack(biases).unsqueeze(1))

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        return (self.weight, self.bias) if count == len(self.weight) else (self.weight[:count], self.bias[:count])


class StackedLinear(Stacked):
    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = self.first(len(inputs))
        if weight.shape[2] == 1:  # not a product, which mixed precision would round to three digits
            return (inputs * weight.transpose(1, 2)).sum(2, keepdim=True) + bias
        return torch.bmm(inputs, weight) + bias


class StackedLayerNorm(Stacked):
    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = self.first(len(inputs))
        return torch.addcmul(bias, F.layer_norm(inputs, inputs.shape[-1:]), weight.unsqueeze(1))


class Separate(nn.ModuleList):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([layer(rows) for layer, rows in zip(self, inputs.unbind(), strict=False)])
