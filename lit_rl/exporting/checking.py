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
from lit_rl_datamodules.collection.state import EpisodeState
from lit_rl_datamodules.spaces import Space, categories, is_float, nest
from lit_rl_datamodules.spaces.actions import BoxCodec
from lit_rl_datamodules.spaces.masks import MASK_KEY

type Runner = Callable[[Sequence[NDArray[Any]]], Sequence[NDArray[Any]]]
"""A loaded file: from one array for each input to one for each output."""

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
    if masks:  # a row that allows nothing is made to allow everything
        stuck = module.masks.stuck(module.prepare(*module.arguments(arrays))[1]).numpy()
        for mask in masks:
            mask[stuck] = 1
    if module.state_sizes:
        arrays.append(rng.uniform(0, 1, (ROWS, sum(module.state_sizes))))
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
        arguments, got = module.arguments(batch), run(batch)
        wanted = _predicted(module, arguments)
        same_form = [(part.shape, part.dtype) for part in got] == [(part.shape, part.dtype) for part in wanted]
        if not (same_form and _agree(module, arguments, wanted, got)):
            raise InputError(
                f"in a batch of {len(batch[0])}, its actions differ from those of `predict`. A network must compute "
                "them from its inputs alone, with PyTorch's functions and without random numbers"
            )


def _predicted(module: Standalone, arguments: tuple[Any, ...]) -> list[NDArray[Any]]:
    """What an agent would give for each output."""
    policy, (observation, *others) = module.policy, arguments
    state = EpisodeState(policy, len(module.leaves[0].of(observation)))
    state.carry = module.inputs_of_step(*arguments)[2].carry if module.state_sizes else state.carry
    action = Predictor(policy).predict(observation, True, others[0] if module.takes_mask else None, lambda rows: state)
    parts = [leaf.of(action) for leaf in module.action_leaves]
    parts += [module.flat_state(state.carry)] if module.state_sizes else []
    return [part.numpy().astype(port.dtype) for part, port in zip(parts, module.signature.outputs, strict=True)]


def _agree(
    module: Standalone, arguments: tuple[Any, ...], wanted: Sequence[NDArray[Any]], got: Sequence[NDArray[Any]]
) -> bool:
    if module.state_sizes and not np.allclose(got[-1], wanted[-1], 10 * TOLERANCE, 10 * TOLERANCE):
        return False
    parts = [*zip((leaf.space for leaf in module.action_leaves), wanted, got, strict=False)]
    tied = np.zeros(len(got[0]), bool)
    for space, own, other in parts:
        if not isinstance(space, spaces.Box):
            tied |= (own != other).reshape(len(own), -1).any(1)
    if tied.any() and not _equally_good(module, arguments, wanted, got):
        return False
    # In mixed actions, another choice comes with other values.
    return all(_near(space, own[~tied], other[~tied]) for space, own, other in parts if isinstance(space, spaces.Box))


def _near(space: spaces.Box, wanted: NDArray[Any], got: NDArray[Any]) -> bool:
    gaps = np.abs(wanted.astype(float) - got)
    if not is_float(space):  # a half may be rounded either way
        return bool(gaps.max(initial=0) <= 1 and gaps.sum() <= gaps.size / ROWS)
    share = max(10 * TOLERANCE, float(np.finfo(wanted.dtype).eps))
    scale = np.maximum(np.abs(wanted), BoxCodec(space).radius.view(space.shape).numpy())
    return bool((gaps <= share * scale).all())


@torch.no_grad()
def _equally_good(module: Standalone, arguments: tuple[Any, ...], *results: Sequence[NDArray[Any]]) -> bool:
    """Either of two choices that are equally good up to rounding will do."""
    policy, (observation, mask, state) = module.policy, module.inputs_of_step(*arguments)
    outputs = policy.recall(observation, mask, state)[0]
    samples = (policy.head.from_env(nest(policy.action_space, map(torch.tensor, parts))) for parts in results)
    best, chosen = (policy.head.preference(outputs, mask, sample) for sample in samples)
    return bool((best - chosen <= TOLERANCE * outputs.flatten(1).abs().amax(1)).all())
