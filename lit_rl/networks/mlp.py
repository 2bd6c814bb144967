"""The multi-layer perceptron and its initialisation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lit_rl.networks.blocks import Activation, Blocks, Residual, plain_blocks
from lit_rl.networks.layers import built_in

HIDDEN_GAIN = math.sqrt(2)
BYTES_PER_WEIGHT = 16
"""In training a float32 weight is held four times: itself, its gradient and Adam's two moments."""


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
    """The `blocks` of the hidden widths, then a linear output layer if `n_outputs` is given.

    With `output_gain`, the weights of the linear layers start orthogonal and their biases at zero.
    """

    def __init__(
        self,
        n_inputs: int,
        hidden: Sequence[int],
        activation: Activation,
        n_outputs: int | None = None,
        output_gain: float | None = None,
        blocks: Blocks = plain_blocks,
        output_layer: type[nn.Linear] = nn.Linear,
    ) -> None:
        super().__init__()
        widths = [n_inputs, *hidden]
        for layer in blocks(widths, activation):
            for part in layer.modules() if isinstance(layer, Residual) else [layer]:
                initialise(part, output_gain and HIDDEN_GAIN)
            self.append(layer)
        if n_outputs is not None:
            self.append(initialise(output_layer(widths[-1], n_outputs), output_gain))


def initialise(layer: nn.Module, gain: float | None) -> nn.Module:
    """Make the weights of a linear or convolutional layer orthogonal with this gain. None leaves them as they are."""
    if gain is not None and isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight, gain)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return layer
