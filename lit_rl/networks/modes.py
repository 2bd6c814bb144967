"""Training and evaluation mode. They change only through `train()` and `eval()`, which a user's layer may override."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn

from lit_rl_datamodules.spaces import Tree
from lit_rl_datamodules.support.ranks import connected, sum_over_ranks

_MODELESS = (
    nn.Linear,
    nn.Conv2d,
    nn.ReLU,
    nn.Tanh,
    nn.LayerNorm,
    nn.Identity,
    nn.Flatten,
    nn.Sequential,
    nn.ModuleList,
    nn.ParameterList,
)


class TrainingMode:
    """A reusable context in which networks train, except for their frozen BatchNorm. It leaves them evaluating.

    Args:
        networks: What to switch.
        whole: Also switch the built-in layers around a user's own, which costs time and changes no result.
    """

    def __init__(self, networks: Sequence[nn.Module], whole: bool = False) -> None:
        self._parts = list(networks) if whole else [part for network in networks for part in _parts_with_modes(network)]
        self._frozen = [layer for part in self._parts for layer in part.modules() if _tracks(layer) and _frozen(layer)]

    def __enter__(self) -> None:
        for part in self._parts:
            part.train()
        for layer in self._frozen:
            layer.eval()

    def __exit__(self, *error: object) -> None:
        for part in self._parts:
            part.eval()


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each layer has the mode that it had."""
    modes = [(layer, layer.training) for layer in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for layer, mode in modes:  # parents come first, and set their children
            if layer.training != mode:
                layer.train(mode)


@torch.no_grad()
def update_batch_norm(network: nn.Module, batches: Iterable[Tree]) -> None:
    """Show `batches` to the layers that keep running statistics, in training mode but without dropout."""
    if all(_tracks(layer) and _frozen(layer) for layer in _layers_with_state(network)):
        return
    with TrainingMode([network]):
        for layer in network.modules():
            if type(layer).__module__ == nn.Dropout.__module__:
                layer.eval()
        for batch in batches:
            network(batch)
    average_batch_norm(network)


@torch.no_grad()
def average_batch_norm(network: nn.Module) -> None:
    """Give every rank the mean of all ranks' BatchNorm statistics, and rank 0's other buffers, as DDP would."""
    for layer in _layers_with_state(network):
        for buffer in layer.buffers(recurse=False):
            if not _tracks(layer):
                _take_from_first_rank(buffer)
            elif buffer.is_floating_point():
                sum_over_ranks(buffer).div_(sum_over_ranks(buffer.new_ones(())))


def _take_from_first_rank(buffer: Tensor) -> None:
    if connected():
        own = torch.zeros_like(buffer) if distributed.get_rank() else buffer
        buffer.copy_(sum_over_ranks(own.contiguous()))


def _parts_with_modes(network: nn.Module) -> list[nn.Module]:
    """The outermost layers that training mode may change."""
    if _is_modeless(network):
        return [part for child in network.children() for part in _parts_with_modes(child)]
    return [network]


def _layers_with_state(network: nn.Module) -> list[nn.Module]:
    """The layers inside `network` whose buffers a pass in training mode may change."""
    inner = (layer for layer in network.modules() if layer is not network and not _is_modeless(layer))
    return [layer for layer in inner if list(layer.buffers(recurse=False))]


def _is_modeless(layer: nn.Module) -> bool:
    return type(layer) in _MODELESS or type(layer).__module__.startswith("lit_rl")


def _tracks(layer: nn.Module) -> bool:
    return bool(getattr(layer, "track_running_stats", False))


def _frozen(layer: nn.Module) -> bool:
    return not all(parameter.requires_grad for parameter in layer.parameters())
