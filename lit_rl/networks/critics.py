"""Several action-value functions that share nothing, and are computed together."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_rl.networks.architecture import Architecture
from lit_rl.networks.blocks import Residual
from lit_rl.networks.heads import full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.mlp import PreciseLinear
from lit_rl.networks.renorm import BatchRenorm
from lit_rl_datamodules.spaces import Space, Tree

NORM_EPS = 1e-5
"""LayerNorm's default, which `StackedLayerNorm` uses."""


@built_in
class Critics(nn.Module):
    """Maps normalised observations and [B, A] actions from -1 to 1 to [n_critics, B, *value_shape] values.

    `value_shape` is () for one value, and for example (25,) for as many quantiles.
    """

    reads_actions = True

    def __init__(
        self, space: Space, n_actions: int, n_critics: int, design: Architecture, value_shape: tuple[int, ...] = ()
    ) -> None:
        super().__init__()
        self.value_shape, n_outputs = value_shape, math.prod(value_shape)
        self.layers: nn.Module | None = None
        """What follows the encoders in `members`, for all critics at once. None if `members` are a user's critics."""
        if design.critic:
            actions, shapes = [torch.zeros(2, n_actions)] * self.reads_actions, [value_shape, (n_outputs,)]
            made = [design.make(design.critic, space, n_actions) for _ in range(n_critics)]
            self.members = nn.ModuleList(design.checked("critic", one, space, shapes, *actions) for one in made)
        else:
            encoders, widths = zip(*(design.make_encoder(space) for _ in range(n_critics)), strict=True)
            self.members = nn.ModuleList(encoders)
            mlps = [design.make_layers("qf", space, n + n_actions * self.reads_actions, n_outputs) for n in widths]
            self.layers = nn.Sequential(*map(_stacked, zip(*mlps, strict=True)))

    def forward(self, observation: Tree, action: Tensor, count: int | None = None) -> Tensor:
        """With `count`, only that many of the critics are computed."""
        return self._values(list(self.members)[:count], observation, action)

    def _values(self, members: Sequence[nn.Module], observation: Tree, *actions: Tensor) -> Tensor:
        if self.layers is None:
            values = torch.stack([member(observation, *actions) for member in members])
        else:
            values = self.layers(torch.stack([torch.cat([encoder(observation), *actions], 1) for encoder in members]))
        return full_precision(values.reshape(values.shape[:2] + self.value_shape))


@built_in
class ChoiceCritics(Critics):
    """For Discrete actions. Each critic has an output for each action, and [B] actions pick among these."""

    reads_actions = False

    def __init__(self, space: Space, n_actions: int, n_critics: int, design: Architecture) -> None:
        super().__init__(space, n_actions, n_critics, design, (n_actions,))

    def forward(self, observation: Tree, action: Tensor | None, count: int | None = None) -> Tensor:
        """Without an `action`, it gives the [n_critics, B, n_actions] values of all."""
        values = self._values(list(self.members)[:count], observation)
        return values if action is None else values.gather(2, action.expand(len(values), -1)[..., None])[..., 0]


def _stacked(layers: Sequence[nn.Module]) -> nn.Module:
    """One layer that applies `layers[i]` to row `i` of [n, B, width] inputs, for n up to `len(layers)`."""
    first = layers[0]
    if type(first) in (nn.Linear, PreciseLinear) and first.bias is not None:
        return StackedLinear(layers)
    if type(first) is nn.LayerNorm and first.bias is not None and first.eps == NORM_EPS:
        return StackedLayerNorm(layers)
    if type(first) is BatchRenorm:
        return BatchRenorm(first.width, first.warmup_steps, (len(layers),))
    if type(first) is Residual:
        return Residual(*map(_stacked, zip(*(layer.children() for layer in layers), strict=True)))
    return Separate(layers) if first.state_dict() else first


class Stacked(nn.Module):
    """Holds the weights and biases of equal layers along a new first axis."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.kind = type(layers[0])
        weights, biases = ([layer.get_parameter(name).detach() for layer in layers] for name in ("weight", "bias"))
        self.weight = nn.Parameter(torch.stack([weight.t() for weight in weights]))
        self.bias = nn.Parameter(torch.stack(biases).unsqueeze(1))

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        """The weights and biases of the first `count` layers."""
        return (self.weight, self.bias) if count == len(self.weight) else (self.weight[:count], self.bias[:count])


@built_in
class StackedLinear(Stacked):
    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = self.first(len(inputs))
        if weight.shape[2] == 1:  # mixed precision would round a matrix product to three digits, but leaves this alone
            return (inputs * weight.transpose(1, 2)).sum(2, keepdim=True) + bias
        if self.kind is PreciseLinear:
            with torch.autocast(inputs.device.type, enabled=False):
                return torch.bmm(inputs.to(weight.dtype), weight) + bias
        return torch.bmm(inputs, weight) + bias


@built_in
class StackedLayerNorm(Stacked):
    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = self.first(len(inputs))
        return torch.addcmul(bias, F.layer_norm(inputs, inputs.shape[-1:]), weight.unsqueeze(1))


@built_in
class Separate(nn.ModuleList):
    """Calls layers of any other kind one after the other."""

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([layer(rows) for layer, rows in zip(self, inputs.unbind(), strict=False)])
