"""Cuts a batch of groups into parts whose gradients are added up, which bounds the memory that an update takes."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_rl.engine.compile.compiler import Compiler
from lit_rl.engine.gradients import shared
from lit_rl.internals import versions
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import Decisions, Groups
from lit_rl_datamodules.spaces import Tree, tree_map

CHUNK_PAIRS = 2**20
"""The pairs of nodes that are encoded at once, by default."""
PIECE_OUTPUTS, PIECE_ROWS = 2**17, range(32, 129, 32)
"""About how many logits are differentiated at once on a CPU, and how many decisions of each instance that may be."""
GPU_PIECE_FACTOR = 8


class Chunks:
    """A chunk is some of a batch's instances, which are encoded at once. Their decisions are then decoded in pieces.

    Each method takes the `size` of a chunk, or None for a size that follows the number of nodes.

    Args:
        policy: What is trained.
        compiler: Compiles its encoder.
        mixed_precision: Whether updates run under autocast, which collection does not.
    """

    def __init__(self, policy: Policy[Any], compiler: Compiler, mixed_precision: bool) -> None:
        self._policy, self._compiler, self._mixed_precision = policy, compiler, mixed_precision
        self._compiled_encode = compiler.wrap(self._encode, differentiable=True)
        self._kept: tuple[Any, Tree] = None, None
        """The weights' versions at the latest collection, and the encoding that they gave, with its history."""

    def encode_to_act(self, constant: Tree, size: int | None) -> Tree:
        """Encode a batch for collection. If it is one chunk the update reuses this, which saves a sixth of the time."""
        if not constant or self._mixed_precision or _chunk_size(constant, size) < len(constant["nodes"]):
            return self._encode(constant)
        with torch.enable_grad():
            self._kept = versions(self._policy), self._compiled_encode(constant)
        return tree_map(Tensor.detach, self._kept[1])

    def of(
        self, groups: Groups, advantage: Tensor, size: int | None, whole_passes: bool
    ) -> Iterator[tuple[float, Sequence[Any]]]:
        """For `Update.in_chunks`: each piece's share of the batch, with its encoding, decisions and advantages.

        With `whole_passes`, which a hook on the backward pass expects, each piece has an encoding of its own.
        """
        (then, kept), self._kept = self._kept, (None, None)
        size = _chunk_size(groups.constant, size)
        for first in range(0, len(advantage), size):
            rows = itemgetter(slice(first, first + size))
            constant, decisions, own = tree_map(rows, (groups.constant, groups.decisions, advantage))
            # Pieces of one shape need one graph, however long the episodes are.
            pieces = decisions.pieces(self._piece_rows(decisions), padded=self._compiler.active)
            share = len(own) / len(advantage)
            if whole_passes:
                yield from ((share, (self._encode(constant), piece, own)) for piece in pieces)
                continue
            is_current = then == versions(self._policy)  # a callback may have changed the weights since
            with shared(kept if is_current else constant and self._compiled_encode(constant)) as encoding:
                yield from ((share, (encoding, piece, own)) for piece in pieces)

    def _encode(self, constant: Tree) -> Tree:
        return self._policy.encode(constant)

    def _piece_rows(self, decisions: Decisions) -> int:
        width = self._policy.head.n_inputs if decisions.mask is None else decisions.mask.shape[-1]
        fitting = [rows for rows in PIECE_ROWS if len(decisions.real) * rows * width <= PIECE_OUTPUTS]
        return max(fitting, default=PIECE_ROWS[0]) * (1 if decisions.real.is_cpu else GPU_PIECE_FACTOR)


def _chunk_size(constant: Tree, size: int | None) -> int:
    return size or max(1, CHUNK_PAIRS // (constant["nodes"].shape[1] ** 2 if constant else 1))
