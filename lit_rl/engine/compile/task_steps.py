"""A step of a policy and of a tensor task as one compiled graph.

Usually episodes restart between two calls of that graph. With small instances they restart inside it, so on a CPU a
whole rollout is a single call.
"""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_rl import internals
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import Collector, Rollout
from lit_rl_datamodules.adapters.tensor import Running, Stepped, TensorEnvs
from lit_rl_datamodules.collection.rollout import Trace
from lit_rl_datamodules.collection.state import EpisodeState, State
from lit_rl_datamodules.spaces import Tree, own_copy, tree_map
from lit_rl_datamodules.support.arrays import Array, like
from lit_rl_datamodules.tasks.base import Batch, choose

SMALL_INSTANCE = 32
"""Up to this many numbers, it pays to draw a spare instance for every step, in case an episode ends there."""
MAX_CHANGES = 6
"""Each change of a task may recompile its steps. The count is saved, so a resumed run gives up when it would have."""

type Episodes = tuple[Running, Tree]
"""The task's side of the episodes in progress, and the policy's carry."""


class TaskSteps:
    """If compiling fails, a method returns None and changes nothing. Eager steps then work or name the cause."""

    def __init__(
        self, policy: Policy[Any], collector: Collector, envs: TensorEnvs, state: EpisodeState, compiler: Compiler
    ) -> None:
        self._policy, self._collector, self._envs, self._state = policy, collector, envs, state
        self._compiler = compiler
        self._fused_step = compiler.attempt(self._step)
        self._fused_turn = compiler.attempt(self._turn)
        self._fused_scan = compiler.attempt(self._scan)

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
                # A GPU would wait at each pass of a compiled loop, so it replays a CUDA graph for each step.
                play = self._fused_scan if self._policy.anchor.is_cpu else self._loop
                played = play((envs.running(), self._state.carry), (torch.cat([*noise]), spares))
        except Exception as error:
            self._compiler.give_up(f"a whole rollout failed ({error!r})")
        if played is None:
            envs.rng.bit_generator.state = before[0]
            generator.set_state(before[1])
            return None
        (running, self._state.carry), trace = played
        envs.go_on_from(running)
        return self._collector.account(trace, envs.last_infos(trace.ended, trace.done))

    def _loop(self, episodes: Episodes, inputs: Tree) -> tuple[Episodes, Trace] | None:
        """`_scan` as a loop in Python."""
        traces = []
        for step in range(len(inputs[0])):
            if not (turn := self._fused_turn(episodes, tree_map(itemgetter(step), inputs))):
                return None
            episodes = turn[0]
            traces.append(turn[1])
        return episodes, tree_map(lambda *steps: torch.stack(steps), *traces)

    # The functions that are compiled

    def _step(
        self, instance: Batch, task_state: Batch, observation: Tree, mask: Tensor | None, state: State, noise: Tensor
    ) -> tuple[Stepped, Tensor, Tree]:
        action, sample, state = self._policy.step(observation, mask, state, noise)
        stepped = self._envs.advance(instance, task_state, action.clone())  # the action may be the sample itself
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
        # The results of a compiled loop's body may not share memory.
        result: tuple[Episodes, Trace] = tree_map(own_copy, ((following, carry), trace))
        return result

    def _scan(self, episodes: Episodes, inputs: Tree) -> tuple[Episodes, Trace]:
        """A `_turn` for each of the [T, N, ...] noise and spare instances in `inputs`."""

        def turn(before: Tree, given: Tree) -> Tree:  # a compiled loop takes no named tuples
            (running, carry), trace = self._turn((Running(*before[0]), before[1]), given)
            return ((*running,), carry), (*trace,)

        (running, carry), trace = internals.scan(turn, ((*episodes[0],), episodes[1]), inputs)
        return (Running(*running), carry), Trace(*trace)
