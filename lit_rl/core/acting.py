"""How a policy acts in a collector's environments. Each way of doing so runs `Policy.step`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lit_rl.core.agent import without_gradients
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.engine.compile.lowering import Function, Lowered, lower
from lit_rl.engine.compile.task_steps import TaskSteps
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import Actor, Collector, InputError, Rollout
from lit_rl_datamodules.adapters.tensor import TensorEnvs
from lit_rl_datamodules.spaces import own_copy, tree_map
from lit_rl_datamodules.support.arrays import Array, like, writable

_NOISE_BLOCK = 2**20
"""How many random numbers are drawn at once, at most."""


def actor_for(policy: Policy[Any], collector: Collector, generator: torch.Generator | None = None) -> Actor:
    """What plays whole episodes after a reset: with the most likely actions, or given a `generator` with samples."""
    if collector.inputs[1] is None and policy.needs_mask:
        raise InputError("The model was trained with action masks, but the evaluation environment has none.")
    state = collector.keep_state_for(policy)
    step = partial(without_gradients(policy)(state.step), *collector.inputs)
    return lambda: step(generator and policy.noise(state.rows, generator))


class Acting:
    """Samples from a policy for training, by the fastest of three means.

    A tensor task's step is compiled together with the policy's, once `compile` has been called. Otherwise a small
    policy without state runs on NumPy, and any other on PyTorch.
    """

    def __init__(self, policy: Policy[Any], collector: Collector) -> None:
        self.policy, self.collector, self.state = policy, collector, collector.keep_state_for(policy)
        self.rows, self.has_tensor_task = collector.envs.num_envs, isinstance(collector.envs, TensorEnvs)
        self._compiled: TaskSteps | None = None
        self._lowered: Lowered[Function | None] = Lowered()

    def compile(self, updates: Compiler) -> None:
        """Compile a tensor task's steps, if the `updates` are compiled."""
        if isinstance(envs := self.collector.envs, TensorEnvs):
            self._compiled = TaskSteps(self.policy, self.collector, envs, self.state, updates.for_steps())

    def collect(self, n_steps: int, generator: torch.Generator, noise_steps: int = 1) -> Rollout:
        """Continue the running episodes for `n_steps` steps of each environment, with new noise every `noise_steps`."""
        if self.policy.training:  # a callback has switched it, but the policy that acts must be the one that learns
            self.policy.eval()
        blocks, carry = partial(self._noise, n_steps, generator, noise_steps), tree_map(own_copy, self.state.carry)
        if not (rollout := self._compiled and self._compiled.rollout(n_steps, blocks(), generator)):
            noise = (step for block in blocks() for step in writable(block))
            rollout = self.collector.collect(
                map(self.sampler(), noise).__next__, n_steps
            )  # a call takes the next noise
        rollout.carry = carry
        return rollout

    def sampler(self) -> Callable[[Array], Sequence[Array]]:
        """From one step's [N, ...] noise to what an `Actor` returns. Get a new one after the policy has changed."""
        self.state.forget_encoding()
        if not (self._compiled and self._compiled.is_active()):
            return self._uncompiled()
        compiled, fallback = self._compiled.step, cache(self._uncompiled)
        return lambda noise: compiled(noise) or fallback()(noise)

    def _uncompiled(self) -> Callable[[Array], Sequence[Array]]:
        policy, anchor, inputs = self.policy, self.policy.anchor, self.collector.inputs
        step = partial(self.state.step, *inputs)
        noise = anchor.new_zeros(self.rows, *policy.head.noise_shape)
        make = partial(lower, step, policy, noise)
        if policy.is_small and not policy.is_recurrent and (on_numpy := self._lowered.get(policy, make, *inputs)):
            return on_numpy
        on_torch = without_gradients(policy)(step)
        return lambda noise: on_torch(like(noise, anchor))

    def _noise(self, n_steps: int, generator: torch.Generator, noise_steps: int) -> Iterator[Tensor]:
        """The noise of a rollout, in [steps, N, ...] blocks."""
        head, rows, anchor = self.policy.head, self.rows, self.policy.anchor
        block = max(1, _NOISE_BLOCK // (rows * math.prod(head.noise_shape))) if noise_steps == 1 else noise_steps
        for start in range(0, n_steps, block):
            steps = min(block, n_steps - start)
            noise = head.noise((math.ceil(steps / noise_steps), rows), generator)
            yield noise.to(anchor).expand(steps, *noise.shape[1:])
