"""Target networks: copies that trail the live networks, so that a value function's targets change slowly."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def target_of[M: nn.Module](network: M) -> M:
    """A copy that no optimiser trains. Keep it as a submodule of the model, so that it is saved."""
    return copy.deepcopy(network).requires_grad_(False)


class Targets:
    """Moves target networks towards their live ones. It holds their weights' memory, so make a new one if that moves.

    Args:
        pairs: Each target network with the live one that it follows. There may be none.
    """

    def __init__(self, pairs: Sequence[tuple[nn.Module, nn.Module]]) -> None:
        self._weights = [weight for target, _ in pairs for weight in _weights(target)]
        self._live_weights = [weight for _, live in pairs for weight in _weights(live)]
        # Buffers are looked up by name, because a layer may assign a new tensor to its buffer.
        self._buffers = [
            (layer, live_layer, name)
            for target, live in pairs
            for layer, live_layer in zip(target.modules(), live.modules(), strict=True)
            for name, _ in live_layer.named_buffers(recurse=False)
        ]

    def move(self, tau: float, times: int = 1) -> None:
        """Move the weights the share `tau` of the way, `times` over, and copy the buffers, such as BatchNorm's."""
        if self._weights:
            torch.foreach.lerp_(self._weights, self._live_weights, 1 - (1 - tau) ** times)
        for layer, live_layer, name in self._buffers:
            getattr(layer, name).copy_(getattr(live_layer, name).detach())


def _weights(network: nn.Module) -> list[Tensor]:
    return [weight.detach() for weight in network.parameters() if weight.is_floating_point() or weight.is_complex()]
