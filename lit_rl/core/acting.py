"""How a policy meets its training environments. With a tensor task, a step of both is one function, which is compiled.

any environment    the policy acts, on NumPy if it is small, and then the environments step
a tensor task      one graph for each step, and episodes restart between two of them
small instances    a rollout restarts episodes inside the graph, so on a CPU it is a single call
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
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
from lit_rl_datamodules.spaces import Tree, own_copy, tree_map
from lit_rl_datamodules.support.arrays import Array, like, writable
from lit_rl_datamodules.tasks.base import Batch

SMALL_INSTANCE = 32
"""Up to this many numbers, it pays to draw a spare instance for every step, in case an episode ends there."""
MAX_CHANGES = 6
"""Each change of a task may compile its steps again. The count is saved, so a resumed run gives up as soon."""
_NOISE_BLOCK = 2**20
"""How many random numbers are drawn at once, at most."""


class Acting:
    """Samples from a policy for one collector. Until `compile` is called, nothing is compiled."""

    def __init__(self, policy: Policy[Any], collector: Collector) -> None:
        self._policy, self._collector = policy, collector
        self.rows, self.has_tensor_task = collector.envs.num_envs, isinstance(collector.envs, TensorEnvs)
        self._compiler: Compiler | None = None

    def compile(self, updates: Compiler) -> None:
        """Compile a tensor task's steps, if the `updates` are."""
        if isinstance(envs := self._collector.envs, TensorEnvs):
            self._envs, self._compiler = envs, updates.for_steps()
            attempt = self._compiler.attempt
            self._fused_step, self._fused_turn = attempt(self._step), attempt(self._turn)
            self._fused_scan = attempt(self._scan)

    def sampler(self) -> Callable[[Array], Sequence[Array]]:
        """From one step's noise to what an `Actor` returns. It is good for one cycle."""
        policy, (observation, flags) = self._policy, self._collector.inputs
        eager = cache(partial(policy.sampler, observation, flags))
        if not self._fuses():
            return eager()
        envs, recall, changing = self._envs, policy.memory_for(observation), policy.split(observation)[1]

        def step(noise: Array) -> Sequence[Array]:
            with torch.no_grad():
                inputs = recall(), envs.instance, envs.states, changing, flags, like(noise, policy.anchor)
                fused = self._fused_step(*inputs)
            return fused or eager()(noise)

        return step

    def collect(self, n_steps: int, generator: torch.Generator) -> Rollout:
        """Continue the running episodes for `n_steps` steps of each environment."""
        if self._policy.training:  # a callback has switched it, but the policy that acts must be the one that learns
            self._policy.eval()
        if self._fuses() and self._restarts_inside() and (rollout := self._whole_rollout(n_steps, generator)):
            return rollout
        noise = (step for block in self._noise(n_steps, generator) for step in writable(block))
        return self._collector.collect(map(self.sampler(), noise).__next__, n_steps)

    def _whole_rollout(self, n_steps: int, generator: torch.Generator) -> Rollout | None:
        """If that fails, all is as it was, and eager steps will either work or name the cause."""
        assert self._compiler is not None
        envs, played = self._envs, None
        states = envs.rng.bit_generator.state, generator.get_state()
        try:
            spares = envs.replacements(n_steps * self.rows)
            spares = tree_map(lambda part: part.contiguous().unflatten(0, (n_steps, self.rows)), spares)
            inputs = torch.cat([*self._noise(n_steps, generator)]), spares
            with self._collector.plain_modes(), torch.no_grad():
                # A GPU would wait at each pass of a compiled loop. It replays a CUDA graph for each step.
                played = (self._fused_scan if self._policy.anchor.is_cpu else self._loop)(envs.running(), inputs)
        except Exception as error:
            self._compiler.give_up(f"a whole rollout failed ({error!r})")
        if played is None:
            envs.rng.bit_generator.state = states[0]
            generator.set_state(states[1])
            return None
        envs.go_on_from(played[0])
        return self._collector.account(played[1], envs.last_infos(played[1].ended, played[1].done))

    def _fuses(self) -> bool:
        if self._compiler and self._envs.changes > MAX_CHANGES:
            self._compiler.give_up("`set_attr` or `call` keeps changing the task")
        return self._compiler is not None and self._compiler.active

    def _restarts_inside(self) -> bool:
        remembers = bool(self._policy.split(self._collector.inputs[0])[0])
        return not remembers and sum(part[0].numel() for part in self._envs.instance.values()) <= SMALL_INSTANCE

    def _noise(self, n_steps: int, generator: torch.Generator) -> Iterator[Tensor]:
        head, rows = self._policy.head, self.rows
        block = max(1, _NOISE_BLOCK // (rows * math.prod(head.noise_shape)))
        for start in range(0, n_steps, block):
            yield head.noise((min(block, n_steps - start), rows), generator).to(self._policy.anchor)

    # What may be compiled

    def _step(
        self, memory: Tree, instance: Batch, state: Batch, changing: Tree, flags: Tensor | None, noise: Tensor
    ) -> tuple[Tensor, Stepped]:
        sample, action = self._policy.decide(memory, changing, flags, noise)
        stepped = self._envs.advance(instance, state, action.clone())  # it may be the sample itself
        return sample, Stepped(tree_map(own_copy, stepped.state), *stepped[1:])

    def _turn(self, running: Running, inputs: tuple[Tensor, Batch]) -> tuple[Running, Trace]:
        envs, (noise, spare) = self._envs, inputs
        seen = tree_map(own_copy, envs.fields(running.instance, running.state))
        sample, stepped = self._step({}, running.instance, running.state, *self._collector.split(seen), noise)
        done, following = envs.restarted(running, stepped, spare)
        ended = (running.instance, stepped.state) if envs.has_info else ()
        trace = Trace(seen, sample, stepped.reward, stepped.terminated, done, stepped.seen, ended, stepped.changed)
        result: tuple[Running, Trace] = tree_map(own_copy, (following, trace))  # a loop's results share no memory
        return result

    def _scan(self, running: Running, inputs: Tree) -> tuple[Running, Trace]:
        def turn(carry: Tree, given: Tree) -> Tree:  # a loop takes no named tuples
            following, trace = self._turn(Running(*carry), given)
            return (*following,), (*trace,)

        carry, trace = internals.scan(turn, (*running,), inputs)
        return Running(*carry), Trace(*trace)

    def _loop(self, running: Running, inputs: Tree) -> tuple[Running, Trace] | None:
        traces = []
        for step in range(len(inputs[0])):
            if not (turn := self._fused_turn(running, tree_map(itemgetter(step), inputs))):
                return None
            running = turn[0]
            traces.append(turn[1])
        return running, tree_map(lambda *steps: torch.stack(steps), *traces)
