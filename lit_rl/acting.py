"""How a policy meets its training environments. With a tensor task, a step of both is one function, which is compiled.

any environment    the policy acts, on NumPy if it is small, and then the environments step
a tensor task      one graph for each step, and episodes restart between two of them
small instances    a rollout restarts episodes inside the graph, so on a CPU it is a single call
"""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_rl import internals
from lit_rl.compiler import Compiler
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import Collector, Rollout
from lit_rl_datamodules.adapters.base import Array, like, writable
from lit_rl_datamodules.adapters.tensor import Running, Stepped, TensorEnvs
from lit_rl_datamodules.rollout import Trace
from lit_rl_datamodules.spaces import Tree, own_copy, tree_map
from lit_rl_datamodules.tasks import Batch

SMALL_INSTANCE = 32
"""Up to this many numbers, it pays to draw a spare instance for every step, in case an episode ends there."""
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
            wrap = self._compiler.wrap
            self._fused_step, self._fused_turn, self._fused_rollout = (
                wrap(self._step),
                wrap(self._turn),
                wrap(self._scan),
            )

    def sampler(self) -> Callable[[Array], Sequence[Array]]:
        """From one step's noise to what an `Actor` returns. It is good for one cycle."""
        policy, (observation, flags) = self._policy, self._collector.inputs
        if not self._fuses():
            return policy.sampler(observation, flags)
        envs, recall, changing = self._envs, policy.memory_for(observation), policy.split(observation)[1]

        @torch.no_grad()
        def step(noise: Array) -> Sequence[Array]:
            inputs = recall(), envs.instance, envs.states, changing, flags, like(noise, policy.anchor)
            result: Sequence[Array] = self._fused_step(*inputs)
            return result

        return step

    def collect(self, n_steps: int, generator: torch.Generator) -> Rollout:
        """Continue the running episodes for `n_steps` steps of each environment."""
        collector, rows = self._collector, self.rows
        if not (self._fuses() and self._restarts_inside()):
            sample = self.sampler()
            noise = (step for block in self._noise(n_steps, generator) for step in writable(block))
            return collector.collect(map(sample, noise).__next__, n_steps)
        spares = tree_map(lambda part: part.unflatten(0, (n_steps, rows)), self._envs.replacements(n_steps * rows))
        inputs = torch.cat([*self._noise(n_steps, generator)]), spares
        with collector.plain_modes(), torch.no_grad():
            # A GPU would wait at each pass of a compiled loop. It replays a CUDA graph for each step.
            play = self._fused_rollout if self._policy.anchor.is_cpu else self._loop
            running, trace = play(self._envs.running(), inputs)
        self._envs.go_on_from(running)
        return collector.account(trace)

    def _fuses(self) -> bool:
        if self._compiler is None:
            return False
        self._compiler.recheck(trusted=False)
        return self._compiler.active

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
        stepped = self._envs.advance(instance, state, action)
        return sample, stepped._replace(state=tree_map(own_copy, stepped.state))

    def _turn(self, running: Running, inputs: tuple[Tensor, Batch]) -> tuple[Running, Trace]:
        envs, (noise, spare) = self._envs, inputs
        seen = envs.fields(running.instance, running.state)
        sample, stepped = self._step({}, running.instance, running.state, *self._collector.split(seen), noise)
        done, following = envs.restarted(running, stepped, spare)
        info = envs.task.info(running.instance, stepped.state)
        trace = Trace(seen, sample, stepped.reward, stepped.terminated, done, stepped.seen, info)
        result: tuple[Running, Trace] = tree_map(own_copy, (following, trace))  # a loop's results share no memory
        return result

    def _scan(self, running: Running, inputs: Tree) -> tuple[Running, Trace]:
        if not torch.compiler.is_compiling():  # it did not compile
            return self._loop(running, inputs)

        def turn(carry: Tree, given: Tree) -> Tree:  # a loop takes no named tuples
            following, trace = self._turn(Running(*carry), given)
            return (*following,), (*trace,)

        carry, trace = internals.scan(turn, (*running,), inputs)
        return Running(*carry), Trace(*trace)

    def _loop(self, running: Running, inputs: Tree) -> tuple[Running, Trace]:
        traces = []
        for step in range(len(inputs[0])):
            running, trace = self._fused_turn(running, tree_map(itemgetter(step), inputs))
            traces.append(trace)
        return running, tree_map(lambda *steps: torch.stack(steps), *traces)
