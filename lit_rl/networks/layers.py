"""The multi-layer perceptron and its initialisation."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lit_rl import internals

type Activation = Callable[[], nn.Module]

HIDDEN_GAIN = math.sqrt(2)
BYTES_PER_WEIGHT = 16
"""In training: itself, its gradient and Adam's two moments."""


class PreciseLinear(nn.Linear):
    """Stays out of mixed precision, whose three digits cannot tell the values of two actions apart."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == self.weight.dtype:
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype))


class MLP(nn.Sequential):
    """Hidden layers with an activation after each, then a linear output layer if `n_outputs` is given.

    With `output_gain`, weights start orthogonal and biases at zero. `layer_norm` goes before each activation.
    """

    def __init__(
        self,
        n_inputs: int,
        hidden: Sequence[int],
        activation: Activation,
        n_outputs: int | None = None,
        output_gain: float | None = None,
        layer_norm: bool = False,
        output_layer: type[nn.Linear] = nn.Linear,
    ) -> None:
        super().__init__()
        for width in hidden:
            self.append(initialise(nn.Linear(n_inputs, width), output_gain and HIDDEN_GAIN))
            self.extend([nn.LayerNorm(width), activation()] if layer_norm else [activation()])
            n_inputs = width
        if n_outputs is not None:
            self.append(initialise(output_layer(n_inputs, n_outputs), output_gain))


def initialise(layer: nn.Linear | nn.Conv2d, gain: float | None) -> nn.Module:
    """Make a layer's weights orthogonal with this gain. None keeps PyTorch's initialisation."""
    if gain is not None:
        nn.init.orthogonal_(layer.weight, gain)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return layer


def is_built_in(network: nn.Module) -> bool:
    """Whether a network does nothing but its PyTorch calls. Of a user's own layers, that cannot be known."""
    return all(
        type(layer).__module__.startswith(("torch.nn.modules.", "lit_rl.")) and not internals.has_forward_hooks(layer)
        for layer in network.modules()
    )
