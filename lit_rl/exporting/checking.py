"""Made-up observations, on which an exported file must act as `predict` does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from lit_rl.core.agent import Predictor
from lit_rl.exporting.interface import Standalone, larger_view
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space, categories, is_float
from lit_rl_datamodules.spaces.actions import BoxCodec, ChoiceCodec
from lit_rl_datamodules.spaces.masks import MASK_KEY

type Runner = Callable[[Sequence[NDArray[Any]]], NDArray[Any]]
"""A loaded file: from one array for each input to the actions."""

ROWS = 32
TOLERANCE = 1e-4
"""What rounding may change, as a share of a logit's size. An action in a Box has ten times as much."""
WIDE = 1e3
"""Bounds beyond this say nothing about the values that occur."""


def made_up(module: Standalone) -> list[list[NDArray[Any]]]:
    """`ROWS` rows of each input, for larger sets too if the policy reads those. They are the same on every call."""
    types = [port.dtype for port in module.signature.inputs]
    batches = [_batch(Standalone(policy)) for policy in dict.fromkeys([larger_view(module.policy), module.policy])]
    return [[array.astype(dtype) for array, dtype in zip(batch, types, strict=True)] for batch in batches]


def _batch(module: Standalone) -> list[NDArray[Any]]:
    rng = np.random.default_rng(0)
    arrays: list[NDArray[Any]] = []
    masks: list[NDArray[Any]] = []
    for leaf in module.leaves:
        if module.policy.reads_mask and leaf.path[0] == MASK_KEY:
            masks.append(rng.integers(2, size=(ROWS, *leaf.shape)))
            arrays.append(masks[-1])
        else:
            arrays.append(_draw(leaf.space, (ROWS, *leaf.shape), rng))
    if module.takes_mask:
        masks.append(rng.random((ROWS, module.masks.width)) < 0.5)
        arrays.append(masks[-1])
    for mask in masks:  # a row that allows nothing is made to allow everything
        mask[module.masks.stuck(module.prepare(*module.arguments(arrays))[1]).numpy()] = 1
    return arrays


def _draw(space: Space, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[Any]:
    if not isinstance(space, spaces.Box):
        sizes, starts = (np.reshape(part, shape[1:]) for part in categories(space))
        return np.asarray(starts + rng.integers(sizes, size=shape))
    low, high = space.low.astype(float), space.high.astype(float)
    narrow = (low >= -WIDE) & (high <= WIDE)
    low, high = np.where(narrow, low, np.clip(-1, low, high)), np.where(narrow, high, np.clip(1, low, high))
    values: NDArray[Any] = rng.uniform(low, high, shape)
    return values if is_float(space) else values.round()


def check(module: Standalone, run: Runner, batches: Sequence[Sequence[NDArray[Any]]]) -> None:
    """Refuse a file that acts otherwise than `predict`, on a batch or on one row."""
    for batch in ([array[:rows] for array in arrays] for arrays in batches for rows in (ROWS, 1)):
        observation, *mask = arguments = module.arguments(batch)
        wanted = (
            Predictor(module.policy).predict(observation, True, *mask).numpy().astype(module.signature.output.dtype)
        )
        got = run(batch)
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype) or not _agree(module, arguments, wanted, got):
            raise InputError(
                f"in a batch of {len(wanted)}, its actions differ from those of `predict`. A network must compute "
                "them from its inputs alone, with PyTorch's functions and without random numbers"
            )


@torch.no_grad()
def _agree(module: Standalone, arguments: tuple[Any, ...], wanted: NDArray[Any], got: NDArray[Any]) -> bool:
    policy, space = module.policy, module.policy.action_space
    if np.array_equal(wanted, got):
        return True
    if isinstance(space, spaces.Box):
        gaps = np.abs(wanted.astype(float) - got)
        if not is_float(space):  # a half may be rounded either way
            return bool(gaps.max() <= 1 and gaps.mean() <= 1 / ROWS)
        share = max(10 * TOLERANCE, float(np.finfo(wanted.dtype).eps))
        scale = np.maximum(np.abs(wanted), BoxCodec(space).radius.view(space.shape).numpy())
        return bool((gaps <= share * scale).all())
    # Either of two choices that are equally good up to rounding will do.
    observation, mask = module.prepare(*arguments)
    outputs = policy.outputs(policy.start(observation).encoding, observation, mask)
    samples = (ChoiceCodec(space).encode(torch.tensor(action)) for action in (wanted, got))
    best, chosen = (policy.head.evaluate(outputs, mask, sample)[0] for sample in samples)
    return bool((best - chosen <= TOLERANCE * outputs.flatten(1).abs().amax(1)).all())
