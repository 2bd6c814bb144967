"""Training and evaluation mode, and the running statistics that layers keep in training mode."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn

from lit_rl.networks.layers import BUILT_IN_TYPES
from lit_rl_datamodules.spaces import Tree
from lit_rl_datamodules.support.ranks import connected, sum_over_ranks

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout


class TrainingMode:
    """A reusable context in which networks train, except for their frozen BatchNorm. It leaves them evaluating."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        layers = [layer for network in networks for layer in network.modules()]
        self._frozen = [layer for layer in layers if _tracks_statistics(layer) and _is_frozen(layer)]
        # PyTorch's own `train` only sets each layer's flag, yet takes as long as a small network's pass. Unless a
        # layer changes what it does, the flags are set directly.
        stock = all(map(_has_stock_modes, layers))
        self._attributes = [vars(layer) for layer in layers if stock]
        self._networks = () if stock else networks

    def __enter__(self) -> None:
        for attributes in self._attributes:
            attributes["training"] = True
        for network in self._networks:
            network.train()
        for layer in self._frozen:
            layer.eval()

    def __exit__(self, *error: object) -> None:
        for attributes in self._attributes:
            attributes["training"] = False
        for network in self._networks:
            network.eval()


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each layer has the mode that it had."""
    modes = [(layer, layer.training) for layer in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for layer, mode in modes:  # A parent's `train` sets its children too, and parents come first.
            if layer.training != mode:
                layer.train(mode)


@torch.no_grad()
def update_batch_norm(network: nn.Module, batches: Iterable[Tree]) -> None:
    """Show `batches` to the layers that keep running statistics, in training mode but without dropout."""
    if all(_tracks_statistics(layer) and _is_frozen(layer) for layer in _layers_with_state(network)):
        return
    with TrainingMode([network]):
        for layer in network.modules():
            if isinstance(layer, _DROPOUTS):
                layer.eval()
        for batch in batches:
            network(batch)
    average_batch_norm(network)


@torch.no_grad()
def average_batch_norm(network: nn.Module) -> None:
    """Give every rank the mean of all ranks' BatchNorm statistics, and rank 0's other buffers, as DDP would."""
    for layer in _layers_with_state(network):
        for buffer in layer.buffers(recurse=False):
            if not _tracks_statistics(layer):
                _take_from_first_rank(buffer)
            elif buffer.is_floating_point():
                sum_over_ranks(buffer).div_(sum_over_ranks(buffer.new_ones(())))


def _take_from_first_rank(buffer: Tensor) -> None:
    if connected():
        own = torch.zeros_like(buffer) if distributed.get_rank() else buffer
        buffer.copy_(sum_over_ranks(own.contiguous()))


def _layers_with_state(network: nn.Module) -> list[nn.Module]:
    """The layers inside `network` whose buffers a pass in training mode may change: BatchNorm and a user's own."""
    inner = (layer for layer in network.modules() if layer is not network and list(layer.buffers(recurse=False)))
    return [layer for layer in inner if _tracks_statistics(layer) or type(layer) not in BUILT_IN_TYPES]


def _has_stock_modes(layer: nn.Module) -> bool:
    methods = "train", "eval", "__setattr__"
    return all(getattr(type(layer), name) is getattr(nn.Module, name) and name not in vars(layer) for name in methods)


def _tracks_statistics(layer: nn.Module) -> bool:
    return bool(getattr(layer, "track_running_stats", False))


def _is_frozen(layer: nn.Module) -> bool:
    return not all(parameter.requires_grad for parameter in layer.parameters())
