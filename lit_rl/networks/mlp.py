"""The multi-layer perceptron, the blocks that it is made of, and its initialisation."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lit_rl.networks.layers import built_in

type Activation = Callable[[], nn.Module]
type Block = Callable[[int, int, Activation], list[nn.Module]]
"""Called as `block(n_inputs, width, activation)`. It returns the layers from [B, n_inputs] to [B, width]."""

HIDDEN_GAIN = math.sqrt(2)
BYTES_PER_WEIGHT = 16
"""In training a float32 weight is held four times: itself, its gradient and Adam's two moments."""


def plain_block(n_inputs: int, width: int, activation: Activation) -> list[nn.Module]:
    return [nn.Linear(n_inputs, width), activation()]


def layer_norm_block(n_inputs: int, width: int, activation: Activation) -> list[nn.Module]:
    return [nn.Linear(n_inputs, width), nn.LayerNorm(width), activation()]


@built_in
class PreciseLinear(nn.Linear):
    """Stays out of mixed precision, whose three digits cannot tell the values of two actions apart."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == self.weight.dtype:
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype))


@built_in
class MLP(nn.Sequential):
    """One block for each hidden width, then a linear output layer if `n_outputs` is given.

    With `output_gain`, the weights of the linear layers start orthogonal and their biases at zero.
    """

    def __init__(
        self,
        n_inputs: int,
        hidden: Sequence[int],
        activation: Activation,
        n_outputs: int | None = None,
        output_gain: float | None = None,
        block: Block = plain_block,
        output_layer: type[nn.Linear] = nn.Linear,
    ) -> None:
        super().__init__()
        for width in hidden:
            for layer in block(n_inputs, width, activation):
                self.append(initialise(layer, output_gain and HIDDEN_GAIN))
            n_inputs = width
        if n_outputs is not None:
            self.append(initialise(output_layer(n_inputs, n_outputs), output_gain))


def initialise(layer: nn.Module, gain: float | None) -> nn.Module:
    """Make the weights of a linear or convolutional layer orthogonal with this gain. None leaves them as they are."""
    if gain is not None and isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight, gain)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return layer
