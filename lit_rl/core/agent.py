"""A policy in a user's hands: `predict` and `agent`, which check and convert whatever they are given."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.engine.compile.lowering import Function, Lowered, lower
from lit_rl.networks.layers import is_built_in
from lit_rl.networks.modes import evaluating
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.collection.state import EpisodeState
from lit_rl_datamodules.spaces import Leaf, is_float, leaves, nest
from lit_rl_datamodules.spaces.mixed import member_of
from lit_rl_datamodules.spaces.precision import check_precision, exact_dtype
from lit_rl_datamodules.spaces.values import ValueCheck, has_fractions, value_checks
from lit_rl_datamodules.support.arrays import Array, on_host

_MAX_LOWERED_ROWS = 64
"""A `Predictor` keeps a lowered network for each size of batch up to this."""


class Agent:
    """Acts through episodes, and holds what the policy remembers of them. `model.agent()` makes one.

    It reads the model's present weights, except that the attention policy encodes an instance only once between
    resets. Two agents share no state.
    """

    def __init__(self, policy: Policy[Any], deterministic: bool = True, predictor: Predictor | None = None) -> None:
        self.deterministic = checks.flag("deterministic", deterministic)
        self._predictor = predictor or Predictor(policy)
        self._state: EpisodeState | None = None

    def reset(self, rows: Any = None) -> None:
        """Begin new episodes.

        Args:
            rows: The rows of the batch in which they begin, as numbers or as one flag for each row. By default they
                begin in all, and the batch may then have another size.
        """
        if rows is None or self._state is None:
            self._state = None
            return
        try:
            index = np.atleast_1d(on_host(rows, None))
            chosen = np.arange(self._state.rows)[index].ravel().tolist() if index.size else []
        except (IndexError, ValueError) as error:
            raise InputError(f"`rows` must be numbers or flags of the {self._state.rows} row(s): {error}.") from None
        if chosen:
            self._state.clear(chosen)
            self._state.forget_encoding()  # the model may have been trained since

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The next action of one episode, or those of a batch. Arguments and result are those of `predict`."""
        return self._predictor.predict(observation, self.deterministic, action_mask, self._state_for)

    def _state_for(self, rows: int) -> EpisodeState:
        state = self._state = self._state or EpisodeState(self._predictor.policy, rows)
        if state.rows != rows:
            raise InputError(f"The agent is in {state.rows} episode(s) but got {rows} observation(s). Call `reset()`.")
        return state


class Predictor:
    """Takes a policy's step on a user's inputs. It holds no state of an episode, so threads can share it."""

    def __init__(self, policy: Policy[Any]) -> None:
        self.policy, self._is_recurrent = policy, policy.is_recurrent
        self._action_leaves = leaves(policy.action_space, kind="action")
        self._checks, self._without_gradients = value_checks(policy.observation_space), without_gradients(policy)
        self._lowered: Lowered[dict[tuple[int, bool], Function | None]] = Lowered()

    def predict(
        self,
        observation: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        state_for: Callable[[int], EpisodeState] | None = None,
    ) -> Any:
        """See `Algorithm.predict`. `state_for` gives the state of a number of rows. Without it, episodes begin."""
        if self.policy.training:
            with evaluating(self.policy):
                return self.predict(observation, deterministic, action_mask, state_for)
        if self._is_recurrent and state_for is None:
            raise InputError("This policy remembers earlier steps, which `predict` cannot. Use `model.agent()`.")
        policy = self.policy.sized_for(observation)
        if type(observation) is tuple and policy.observation_space.shape and isinstance(observation[-1], dict):
            raise InputError("`reset` returns `(observation, info)`. Pass only the observation.")
        given = [leaf.of(observation) for leaf in policy.leaves]
        wants_tensors = isinstance(given[0], Tensor)
        arrays = [value if isinstance(value, Tensor) else np.asarray(value) for value in given]
        tests = self._checks if policy is self.policy else value_checks(policy.observation_space)
        batch = checked_batch(policy.leaves, tests, arrays)
        arrays, rows = arrays if batch else [array[None] for array in arrays], math.prod(batch)
        in_numpy = deterministic and not (wants_tensors or self._is_recurrent) and 0 < rows <= _MAX_LOWERED_ROWS
        mask = policy.read_mask(observation, action_mask, rows, in_numpy)
        if mask is not None and policy.masks.stuck(mask).any():
            raise InputError("The action mask allows no action.")
        state = state_for and state_for(rows)
        if in_numpy and policy.is_small and (on_numpy := self._on_numpy(arrays, mask)):
            action: Any = on_numpy(arrays, mask)
            return action if batch else action[0]
        noise = None if deterministic else policy.head.noise((rows,)).to(policy.anchor)
        with self._without_gradients():
            action = _step(policy, state, noise, *as_tensors(policy.leaves, policy.anchor, arrays, mask))[0]
        parts = [
            leaf.of(action).to(given[0].device, copy=True)
            if wants_tensors
            else on_host(leaf.of(action), leaf.space.dtype)
            for leaf in self._action_leaves
        ]
        single = (member_of(leaf, part, 0) for leaf, part in zip(self._action_leaves, parts, strict=True))
        return nest(policy.action_space, parts if batch else single)

    def _on_numpy(self, arrays: list[Array], mask: Array | None) -> Function | None:
        """From NumPy leaves and a mask of these shapes to actions. None if the network cannot be lowered."""
        policy = self.policy
        known, key = self._lowered.get(policy, dict), (len(arrays[0]), mask is None)
        if key not in known and policy.anchor.is_cpu and policy.anchor.dtype != torch.bfloat16:
            tensors = as_tensors(policy.leaves, policy.anchor, arrays, mask)
            lowered = lower(partial(_step, policy, None, None), policy, *tensors)
            dtypes = [tensor.numpy().dtype for tensor in tensors[: len(arrays)]]
            known[key] = lowered and partial(_act_on_arrays, lowered, dtypes, policy.action_space.dtype)
        return known.get(key)


def without_gradients(network: nn.Module) -> Callable[..., Any]:
    """The mode to act in. Inference mode is faster, but what a user's layer cached in it would break training."""
    return torch.inference_mode if is_built_in(network) else torch.no_grad


def checked_batch(parts: Sequence[Leaf], tests: Sequence[ValueCheck], arrays: list[Array]) -> tuple[int, ...]:
    """Refuse bad observations. Return the shape of the batch, which is () for a single one."""
    batch = tuple(arrays[0].shape[: arrays[0].ndim > len(parts[0].shape)])
    for leaf, array in zip(parts, arrays, strict=True):
        if array.shape != batch + leaf.shape:
            raise InputError(
                f"{leaf.name} has shape {tuple(array.shape)}. The model reads {leaf.shape}, or a batch of "
                "these with one leading axis that is the same for every part."
            )
        if not is_float(leaf.space) and has_fractions(array):
            raise InputError(f"{leaf.name} holds fractions; its space is {leaf.space}.")
    for field, problem, passes in tests:
        if not passes(arrays[field]):
            raise InputError(f"{problem}.")
    return batch


def as_tensors(parts: Sequence[Leaf], anchor: Tensor, arrays: list[Array], mask: Array | None) -> list[Tensor]:
    """The leaves of observations, and then their mask if there is one, in the types and on the device of `anchor`."""
    device, tensors = anchor.device, []
    for leaf, array in zip(parts, arrays, strict=True):
        # The copy admits read-only arrays and negative strides.
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(array.copy())
        tensors.append(tensor.to(device, exact_dtype(leaf.space, anchor.dtype, device)))
        check_precision(leaf, tensors[-1], device)
    return tensors if mask is None else [*tensors, torch.as_tensor(mask, device=device)]


def _step(
    policy: Policy[Any], state: EpisodeState | None, noise: Tensor | None, *tensors: Tensor
) -> tuple[Tensor, ...]:
    """The actions and the samples for what `as_tensors` gives. Without a `state`, episodes begin."""
    observation = nest(policy.observation_space, tensors)
    mask = tensors[-1] if len(tensors) > len(policy.leaves) else None
    if state:
        return state.step(observation, mask, noise)
    return policy.step(observation, mask, policy.start(observation), noise)[:2]


def _act_on_arrays(lowered: Function, dtypes: Any, action_dtype: Any, arrays: Any, mask: Array | None) -> Any:
    inputs = [np.asarray(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
    return (lowered(*inputs) if mask is None else lowered(*inputs, mask))[0].astype(action_dtype)
