"""Makes optimisers whose rates follow schedules, and keeps their state fit for a fused step."""

import inspect
from annotationlib import Format
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from lit_rl import internals
from lit_rl_datamodules import InputError


def make_optimizer(
    factory: partial[Any],
    groups: Sequence[tuple[str, Sequence[nn.Parameter]]],
    rate: float,
    for_adam: Mapping[str, Any] | None = None,
) -> optim.Optimizer:
    """An optimiser with one group for each pair of a schedule's name and parameters, starting at `rate`.

    Adam gets the keywords `for_adam`, and AdamW their `betas`, unless the user gives others.
    """
    if "lr" in factory.keywords:
        raise InputError("Set the rate with `learning_rate`, not in `optimizer_kwargs`.")
    defaults: dict[str, Any] = {"lr": rate}
    if factory.func is optim.Adam:
        defaults |= for_adam or {}
    elif factory.func is optim.AdamW and for_adam and "betas" in for_adam:
        defaults["betas"] = for_adam["betas"]
    # A fused step walks each parameter's memory from end to end.
    can_fuse = all(p.is_floating_point() and _is_gapless(p) for _, parameters in groups for p in parameters)
    if factory.func in (optim.Adam, optim.AdamW) and can_fuse and not factory.keywords.get("foreach"):
        defaults["fused"] = True
    tables = [{"params": list(parameters), "schedule": name} for name, parameters in groups]
    try:
        optimizer: optim.Optimizer = factory(tables, **(defaults | factory.keywords))
    except (TypeError, ValueError) as error:
        raise InputError(f"`optimizer` cannot be made with these `optimizer_kwargs`: {error}") from error
    closure = inspect.signature(optimizer.step, annotation_format=Format.FORWARDREF).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(f"`optimizer` {type(optimizer).__name__} evaluates the loss several times a step. Use Adam.")
    if all(p.is_cpu for _, parameters in groups for p in parameters):
        internals.skip_capture_check(optimizer)
    return optimizer


def align_state(optimizer: optim.Optimizer) -> None:
    """Give an optimiser's moments their parameters' strides, which may have changed since they were made or saved."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_moment = isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse
            if is_moment and value.stride() != parameter.stride() and _is_gapless(parameter):
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _is_gapless(tensor: Tensor) -> bool:
    """Whether its elements fill one block of memory, in any order."""
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()
