"""What a model makes of given observations and actions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl.core.agent import as_tensors, checked_batch
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import InputError
from lit_rl_datamodules.collection.state import History
from lit_rl_datamodules.spaces import Leaf, Space, Tree, leaves, nest, same_layout
from lit_rl_datamodules.spaces.actions import BoxCodec
from lit_rl_datamodules.spaces.values import value_checks
from lit_rl_datamodules.support.arrays import on_host


class Assessment(NamedTuple):
    """One number for each observation, or None where an algorithm has no such thing."""

    value: Any
    """The expected discounted return: of the observation for PPO and A2C, and otherwise of the action."""
    log_prob: Any
    """Of the action. For a Box it is a density, in the space's own units."""
    entropy: Any
    """Of the policy, in the same units."""


@torch.no_grad()
def assess(
    policy: Policy[Any],
    space: Space,
    value_at: Callable[[Tree, Tensor], Tensor | None],
    observation: Any,
    action: Any,
    action_mask: Any,
) -> Assessment:
    """See `Model.evaluate_actions`. `space` is that of whole observations, with what only critics see."""
    is_whole, policy = same_layout(space, policy.observation_space), policy.sized_for(observation)
    space = policy.observation_space if is_whole else space
    tensors, batch = _read(policy, space, leaves(space), observation)
    seen, rows = nest(space, tensors), len(tensors[0])
    if (mask := policy.read_mask(observation, action_mask, rows)) is not None and policy.masks.stuck(mask).any():
        raise InputError("The action mask allows no action.")
    encoding, head = policy.start(seen).encoding, policy.head
    if policy.is_recurrent:
        seen = History(seen, policy.anchor.new_zeros(rows, dtype=torch.bool), (), rows)
    outputs, parts = policy.outputs(encoding, seen, mask), leaves(policy.action_space, kind="action")
    if action is None:
        sample = head.sample(outputs, mask, None)
    else:
        actions, own_batch = _read(policy, policy.action_space, parts, action)
        if own_batch != batch:
            raise InputError(f"There are {len(actions[0])} action(s) for {rows} observation(s).")
        sample = head.from_env(nest(policy.action_space, actions))
    # A head's samples are in units of half of each range.
    radii = [BoxCodec(leaf.space).radius for leaf in parts if isinstance(leaf.space, spaces.Box)]
    stretch = sum(float(radius[radius > 0].log().sum()) for radius in radii)
    log_prob, entropy = head.likelihood(outputs, mask, sample)
    results = (
        value_at(seen, sample),
        None if log_prob is None else log_prob - stretch,
        None if entropy is None else entropy + stretch,
    )
    first = leaves(space)[0].of(observation)

    def given_back(values: Tensor) -> Any:
        values = values if batch else values[0]
        return values.to(first.device) if isinstance(first, Tensor) else on_host(values, None)[()]

    return Assessment(*(None if values is None else given_back(values) for values in results))


def _read(policy: Policy[Any], space: Space, parts: list[Leaf], given: Any) -> tuple[list[Tensor], tuple[int, ...]]:
    """The checked [B, ...] leaves of one member of `space` or of a batch, and that batch's shape."""
    arrays = [value if isinstance(value := leaf.of(given), Tensor) else np.asarray(value) for leaf in parts]
    batch = checked_batch(parts, value_checks(space, parts[0].kind), arrays)
    return as_tensors(parts, policy.anchor, arrays if batch else [array[None] for array in arrays], None), batch
