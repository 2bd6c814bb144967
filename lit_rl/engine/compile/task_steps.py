"""A step of a policy and of a tensor task as one compiled graph.

Usually episodes restart between two calls of that graph. With small instances they restart inside it, and it reads and
writes tensors that hold the whole rollout. Python then does nothing between two steps.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lit_rl.engine.compile import inductor
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import Collector, Rollout
from lit_rl_datamodules.adapters.tensor import Running, Stepped, TensorEnvs
from lit_rl_datamodules.collection.rollout import Trace
from lit_rl_datamodules.collection.state import EpisodeState, State
from lit_rl_datamodules.spaces import Tree, own_copy, tensors_of, tree_map
from lit_rl_datamodules.support.arrays import Array, like
from lit_rl_datamodules.tasks.base import Batch, choose

SMALL_INSTANCE = 32
"""Up to this many numbers, it pays to draw a spare instance for every step, in case an episode ends there."""
MAX_CHANGES = 6
"""Each change of a task may recompile its steps. The count is saved, so a resumed run gives up when it would have."""

type Episodes = tuple[Running, Tree]
"""The task's side of the episodes in progress, and the policy's carry."""


class Tape(NamedTuple):
    """A rollout in progress. Its tensors serve every rollout of their size."""

    time: Tensor
    """[1] The next step's number."""
    episodes: Episodes
    inputs: tuple[Tensor, Batch]
    """[T, N, ...] The noise, and the spare instances."""
    trace: Trace


class TaskSteps:
    """If compiling fails, a method returns None and changes nothing. Eager steps then work or name the cause."""

    def __init__(
        self, policy: Policy[Any], collector: Collector, envs: TensorEnvs, state: EpisodeState, compiler: Compiler
    ) -> None:
        self._policy, self._collector, self._envs, self._state = policy, collector, envs, state
        self._compiler = compiler
        self._fused_step = compiler.attempt(self._step)
        self._fused_turn = compiler.attempt(self._turn_on_tape, pure=True)
        self._tape: Tape | None = None

    def is_active(self) -> bool:
        if self._envs.changes > MAX_CHANGES:
            self._compiler.give_up("`set_attr` or `call` keeps changing the task")
        return self._compiler.active

    @torch.no_grad()
    def step(self, noise: Array) -> tuple[Stepped, Tensor] | None:
        """What an `Actor` returns, with the result of the actions in their place."""
        policy, envs, (observation, mask) = self._policy, self._envs, self._collector.inputs
        inputs = policy.split(observation)[1], mask, self._state.current(observation), like(noise, policy.anchor)
        if not (result := self._fused_step(envs.instance, envs.states, *inputs)):
            return None
        stepped, sample, self._state.carry = result
        return stepped, sample

    def rollout(self, n_steps: int, noise: Iterable[Tensor], generator: torch.Generator) -> Rollout | None:
        """A whole rollout, if episodes can restart inside the graph. `noise` draws its blocks from `generator`."""
        envs, played = self._envs, None
        is_small = sum(part[0].numel() for part in envs.instance.values()) <= SMALL_INSTANCE
        # A policy that encodes its instances would have to encode every spare one.
        if not (self.is_active() and is_small) or self._policy.split(self._collector.inputs[0])[0]:
            return None
        before = envs.rng.bit_generator.state, generator.get_state()
        try:
            spares = envs.replacements(n_steps * envs.num_envs)
            spares = tree_map(lambda part: part.contiguous().unflatten(0, (n_steps, envs.num_envs)), spares)
            with self._collector.plain_modes(), torch.no_grad():
                played = self._play((envs.running(), self._state.carry), (torch.cat([*noise]), spares))
        except Exception as error:
            self._compiler.give_up(f"a whole rollout failed ({error!r})")
        if played is None:
            envs.rng.bit_generator.state = before[0]
            generator.set_state(before[1])
            return None
        (running, self._state.carry), trace = played
        envs.go_on_from(running)
        return self._collector.account(trace, envs.last_infos(trace.ended, trace.done))

    def _play(self, episodes: Episodes, inputs: Tree) -> tuple[Episodes, Trace] | None:
        """A `_turn` for each of the [T, N, ...] noise and spare instances in `inputs`."""
        given, n_steps = (torch.zeros(1, dtype=torch.int64, device=inputs[0].device), episodes, inputs), len(inputs[0])
        if self._tape and _layout(self._tape[:3]) == _layout(given):
            tree_map(Tensor.copy_, self._tape[:3], given)
        else:
            with isolate_rng(include_cuda=inputs[0].is_cuda):  # This turn only shows the shapes of a trace.
                trace = self._turn(tree_map(own_copy, episodes), tree_map(lambda part: part[0].clone(), inputs))[1]
            traces = tree_map(lambda part: part.new_empty(n_steps, *part.shape), trace)
            self._tape = Tape._make((*tree_map(own_copy, given), traces))
            if inputs[0].is_cuda:
                inductor.mark_static(*tensors_of(self._tape))
        self._compiler.recheck(trusted=True)  # None of a user's code runs between two turns.
        try:
            if any(self._fused_turn() is None for _ in range(n_steps)):
                return None
        finally:
            self._compiler.recheck(trusted=False)
        played: tuple[Episodes, Trace] = tree_map(torch.clone, (self._tape.episodes, self._tape.trace))
        return played

    # The functions that are compiled

    def _step(
        self, instance: Batch, task_state: Batch, observation: Tree, mask: Tensor | None, state: State, noise: Tensor
    ) -> tuple[Stepped, Tensor, Tree]:
        action, sample, state = self._policy.step(observation, mask, state, noise)
        stepped = self._envs.advance(instance, task_state, tree_map(torch.clone, action))  # it may be the sample itself
        return Stepped(tree_map(own_copy, stepped.state), *stepped[1:]), sample, state.carry

    def _turn(self, episodes: Episodes, inputs: tuple[Tensor, Batch]) -> tuple[Episodes, Trace]:
        """A step, after which the rows that it ended begin their spare instances."""
        envs, (running, carry), (noise, spare) = self._envs, episodes, inputs
        seen = tree_map(own_copy, envs.fields(running.instance, running.state))
        stepped, sample, carry = self._step(*running[:2], *self._collector.split(seen), State({}, carry), noise)
        done, following = envs.restarted(running, stepped, spare)
        carry = choose(done, tree_map(torch.zeros_like, carry), carry)
        ended = (running.instance, stepped.state) if envs.has_info else ()
        trace = Trace(seen, sample, stepped.reward, stepped.terminated, done, stepped.seen, ended, stepped.changed)
        result: tuple[Episodes, Trace] = tree_map(own_copy, ((following, carry), trace))  # not views of the tape
        return result

    def _turn_on_tape(self) -> tuple[()]:
        assert self._tape is not None
        time, episodes, inputs, traces = self._tape
        following, trace = self._turn(episodes, tree_map(lambda part: part[time][0], inputs))
        tree_map(lambda steps, step: steps.index_put_((time,), step[None]), traces, trace)
        tree_map(_overwrite, episodes, following)
        time += 1
        return ()


def _layout(tree: Tree) -> Tree:
    return tree_map(lambda part: (part.shape, part.dtype), tree)


def _overwrite(part: Tensor, value: Tensor) -> None:
    if part.shape != value.shape or part.dtype != value.dtype:
        raise TypeError("a step changes the shape or the type of the state")
    part.copy_(value)
