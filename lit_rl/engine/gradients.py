"""Gradients as one flat vector, which is quick to clip and to add up over ranks, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rl_datamodules.support.ranks import sum_over_ranks

type Gradients = Sequence[Tensor | None]
"""One for each parameter, or None where the loss does not depend on it."""

type Missing = tuple[int, ...]
"""The places of the parameters that have no gradient."""


class FlatLayout:
    """Where each parameter's gradient lies in the vector.

    With several ranks, the vector ends in one more number for each parameter, in which `total` counts the ranks
    that have no gradient for it.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], world_size: int) -> None:
        self._parameters, self._world_size = parameters, world_size
        self.sizes = [parameter.numel() * (1 + parameter.is_complex()) for parameter in parameters]
        self._plain = len({p.dtype for p in parameters}) == 1 and all(
            p.is_contiguous() and p.is_floating_point() for p in parameters
        )

    def flatten(self, gradients: Gradients) -> Tensor:
        """A missing gradient counts as zeros."""
        parts = [torch.zeros_like(p) if g is None else g for p, g in zip(self._parameters, gradients, strict=True)]
        if not self._plain:
            parts = [torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in parts]
        if self._world_size > 1:
            parts.append(parts[0].new_zeros(len(parts)))
        return torch.cat([part.reshape(-1) for part in parts])

    def total(self, flat: Tensor, missing: Missing) -> tuple[Tensor, Missing]:
        """The sum over ranks, without the counts, and what every rank misses."""
        if self._world_size == 1:
            return flat, missing
        end = len(flat) - len(self._parameters)
        if missing:
            flat[end:][list(missing)] = 1
        flat = sum_over_ranks(flat)
        if missing:
            counts = flat[end:].tolist()
            missing = tuple(place for place in missing if counts[place] == self._world_size)
        return flat[:end], missing

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        """Each with its parameter's type and strides, since fused optimisers walk the two by memory."""
        pairs = zip(flat.split(self.sizes), self._parameters, strict=True)
        return [part.view_as(p) if self._plain else _arranged_like(p, part) for part, p in pairs]


def missing_of(gradients: Gradients) -> Missing:
    return tuple([place for place, gradient in enumerate(gradients) if gradient is None])


def dense(gradients: Gradients) -> Gradients:
    """Sparse gradients, as of an `nn.Embedding`, in the form that can be clipped and added up."""
    return [gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient for gradient in gradients]


def align_state(optimizer: Optimizer) -> None:
    """Give an optimiser's moments their parameters' strides, which may have changed since they were made or saved."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_moment = isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse
            if is_moment and value.stride() != parameter.stride() and is_gapless(parameter):
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def is_gapless(tensor: Tensor) -> bool:
    """Whether its elements fill one block of memory, in any order."""
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def _arranged_like(parameter: Tensor, part: Tensor) -> Tensor:
    values = torch.complex(part[::2], part[1::2]) if parameter.is_complex() else part
    return torch.empty_like(parameter).copy_(values.view(parameter.shape))
