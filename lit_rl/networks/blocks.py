"""What the hidden layers of a multi-layer perceptron can be made of."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from torch import Tensor, nn

from lit_rl.networks.layers import built_in

type Activation = Callable[[], nn.Module]
type Norm = Callable[[int], nn.Module]
"""Makes a normalising layer of a given width."""
type Blocks = Callable[[Sequence[int], Activation], Iterator[nn.Module]]
"""Given the number of inputs followed by the hidden widths, it yields the layers from the first to the last."""

EXPANSION = 4
"""How many times as wide a residual block is on the inside."""


def plain_blocks(widths: Sequence[int], activation: Activation) -> Iterator[nn.Module]:
    for n_inputs, width in pairwise(widths):
        yield from (nn.Linear(n_inputs, width), activation())


def layer_norm_blocks(widths: Sequence[int], activation: Activation) -> Iterator[nn.Module]:
    for n_inputs, width in pairwise(widths):
        yield from (nn.Linear(n_inputs, width), nn.LayerNorm(width), activation())


def norm_first_blocks(widths: Sequence[int], activation: Activation, norm: Norm) -> Iterator[nn.Module]:
    """Each linear layer reads normalised values, the output layer too."""
    for n_inputs, width in pairwise(widths):
        yield from (norm(n_inputs), nn.Linear(n_inputs, width), activation())
    yield norm(widths[-1])


def residual_blocks(widths: Sequence[int], activation: Activation, norm: Norm = nn.LayerNorm) -> Iterator[nn.Module]:
    """SimBa's (Lee et al. 2025, arXiv:2410.09754): a linear embedding, one residual block for each width, a norm."""
    for index, (n_inputs, width) in enumerate(pairwise(widths)):
        if index == 0 or n_inputs != width:
            yield nn.Linear(n_inputs, width)
        inner = EXPANSION * width
        yield Residual(norm(width), nn.Linear(width, inner), activation(), nn.Linear(inner, width))
    if len(widths) > 1:
        yield norm(widths[-1])


@built_in
class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        change: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return input + change
