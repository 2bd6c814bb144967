"""The multi-layer perceptron, its initialisation, and the mark that tells built-in layers from a user's own."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lit_rl import internals

type Activation = Callable[[], nn.Module]

HIDDEN_GAIN = math.sqrt(2)
BYTES_PER_WEIGHT = 16
"""In training a float32 weight is held four times: itself, its gradient and Adam's two moments."""
BUILT_IN_TYPES: set[object] = {getattr(nn, name) for name in nn.modules.__all__}
"""PyTorch's stock layers, and the classes that are marked with `built_in`."""


def built_in[M: type[nn.Module]](cls: M) -> M:
    """Mark a class whose passes do nothing but PyTorch calls, and keep no state in Python objects.

    Such passes can be recorded once and replayed. A subclass may do anything, so it does not inherit the mark.
    """
    BUILT_IN_TYPES.add(cls)
    return cls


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
        type(layer).__module__.startswith(("torch.nn.modules.", "lit_rl")) and not internals.has_forward_hooks(layer)
        for layer in network.modules()
    )


def count_units(network: nn.Module) -> int:
    """About how many numbers its trained layers put out for one row. Each unit has one bias."""
    return sum(p.numel() for name, p in network.named_parameters() if p.requires_grad and name.endswith("bias"))
