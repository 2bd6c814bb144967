"""Gradients as one flat vector, which is quick to clip and to average over ranks, and back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_rl_datamodules.spaces import Tree, tree_map
from lit_rl_datamodules.support.ranks import sum_over_ranks

type Stats = dict[str, Tensor]
"""Scalars to log, by name."""

type Gradients = Sequence[Tensor | None]
"""One for each parameter, or None where the loss does not depend on it."""

type Missing = tuple[int, ...]
"""The places of the parameters that have no gradient."""


class Clip(NamedTuple):
    """Parameters whose joint gradient norm is limited, and logged under `name`."""

    name: str
    parameters: Sequence[nn.Parameter]
    max_norm: float | None

    def without_frozen(self) -> Clip:
        return self._replace(parameters=[parameter for parameter in self.parameters if parameter.requires_grad])

    def factor(self, norm: Tensor) -> Tensor | None:
        """What a gradient of this norm is multiplied by, as in `nn.utils.clip_grad_norm_`. None without a limit."""
        return None if self.max_norm is None else (self.max_norm / (norm + 1e-6)).clamp(max=1)


class FlatLayout:
    """Where each parameter's gradient lies in the vector.

    With several ranks, the vector ends in one more number for each parameter, in which `total` counts the ranks
    that have no gradient for it.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], world_size: int) -> None:
        self.parameters, self._world_size = parameters, world_size
        self._sizes = [flat_size(parameter) for parameter in parameters]
        self._can_view = len({p.dtype for p in parameters}) == 1 and all(
            p.is_contiguous() and p.is_floating_point() for p in parameters
        )

    def flatten(self, gradients: Gradients) -> Tensor:
        """A missing gradient counts as zeros."""
        parts = [torch.zeros_like(p) if g is None else g for p, g in zip(self.parameters, gradients, strict=True)]
        if not self._can_view:
            parts = [torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in parts]
        if self._world_size > 1:
            parts.append(parts[0].new_zeros(len(parts)))
        return torch.cat([part.reshape(-1) for part in parts])

    def average(self, flat: Tensor, missing: Missing) -> tuple[Tensor, Missing]:
        """The mean over ranks, and the places that every rank misses."""
        if self._world_size == 1:
            return flat, missing
        flat, missing = self.total(flat, missing)
        return flat.div_(self._world_size), missing

    def total(self, flat: Tensor, missing: Missing) -> tuple[Tensor, Missing]:
        """The sum over several ranks, without the counts."""
        end = len(flat) - len(self.parameters)
        if missing:
            flat[end:][list(missing)] = 1
        flat = sum_over_ranks(flat)
        if missing:
            counts = flat[end:].tolist()
            missing = tuple(place for place in missing if counts[place] == self._world_size)
        return flat[:end], missing

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        """Each with its parameter's type and strides, since a fused optimiser pairs their elements by address."""
        pairs = zip(flat.split(self._sizes), self.parameters, strict=True)
        return [part.view_as(p) if self._can_view else _arranged_like(p, part) for part, p in pairs]


def flat_size(parameter: Tensor) -> int:
    """How many real numbers it holds."""
    return parameter.numel() * (1 + parameter.is_complex())


def missing_of(gradients: Gradients) -> Missing:
    return tuple([place for place, gradient in enumerate(gradients) if gradient is None])


def dense(gradients: Gradients) -> Gradients:
    """Sparse gradients, as of an `nn.Embedding`, in the form that can be clipped and added up."""
    return [gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient for gradient in gradients]


@contextmanager
def shared(computed: Tree) -> Iterator[Tree]:
    """Stand-ins for tensors that several chunks of `Update.in_chunks` read.

    They gather the chunks' gradients. At the end, one backward pass takes these on through `computed`.
    """
    copies = tree_map(lambda part: part.detach().requires_grad_(part.requires_grad), computed)
    yield copies
    pairs: list[tuple[Tensor, Any]] = []
    tree_map(lambda part, copy: None if copy.grad is None else pairs.append((part, copy.grad)), computed, copies)
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))


def _arranged_like(parameter: Tensor, part: Tensor) -> Tensor:
    values = torch.complex(part[::2], part[1::2]) if parameter.is_complex() else part
    return torch.empty_like(parameter).copy_(values.view(parameter.shape))
