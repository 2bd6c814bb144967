"""The loop between a policy and a batch of environments."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules.adapters.base import Ending, Envs
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.collection.checking import Checker
from lit_rl_datamodules.collection.ledger import Ledger
from lit_rl_datamodules.collection.rollout import Cycle, Episode, Rollout, Step, Trace
from lit_rl_datamodules.collection.state import EpisodeState, PolicyLike
from lit_rl_datamodules.spaces import Tree, nest, tensors_of, tree_map
from lit_rl_datamodules.spaces.conversion import BadValue
from lit_rl_datamodules.spaces.precision import check_precision, kept_dtype
from lit_rl_datamodules.spaces.values import check_unchanged
from lit_rl_datamodules.support.arrays import Array, on_host, writable
from lit_rl_datamodules.support.packing import pack

type Actor = Callable[[], Sequence[Array]]
"""Returns the [N, ...] actions to take and the samples to store, for what `Collector.inputs` hold now.

It is called once a step, with gradients enabled around it. What it remembers belongs in `Collector.state`.
"""


class Collector:
    """Steps environments with an actor, and keeps the state of their episodes.

    Args:
        envs: The environments.
        device: Where the actor wants its inputs.
        dtype: The actor's floating-point type.
    """

    def __init__(self, envs: Envs, device: torch.device, dtype: torch.dtype) -> None:
        self.envs, self.device, self.dtype = envs, device, dtype
        envs.dtype, envs.device = dtype, device
        self._checker = Checker(envs)
        self.state: EpisodeState | None = None
        self.on_new_episodes: list[Callable[[], None]] = []
        """Called after a reset. Whatever stores steps must then count the episodes in progress as truncated."""

    def keep_state_for(self, policy: PolicyLike) -> EpisodeState:
        """A new state for `policy` to act with. The collector saves it, and clears a row when an episode begins."""
        self.state = EpisodeState(policy, self.envs.num_envs)
        return self.state

    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        """Start new episodes: see `Envs.reset`."""
        envs = self.envs
        self._ledger = Ledger(envs.name, envs.num_envs)
        with self.plain_modes():  # in inference mode, later steps could not write to the tensors made here
            try:
                envs.reset(seed, only)
                self.arrays = [writable(tensor) for tensor in envs.seen]
                """Handles on `envs.seen`."""
                self._begin(list(range(envs.num_envs)))
                self._checker.check_seen(self.arrays)
            except BadValue as error:
                raise self._ledger.located(error) from None
            moved = [tensor.to(self.device) for tensor in envs.seen]
        for leaf, rows in zip(envs.leaves, envs.seen, strict=False):
            check_precision(leaf, rows, self.device)
        self._moves = [(copy, tensor) for copy, tensor in zip(moved, envs.seen, strict=True) if copy is not tensor]
        self.inputs = self.split(moved)
        """The observations and masks on the actor's device. Until the next reset, steps overwrite them."""
        for notify in self.on_new_episodes:
            notify()

    def step(self, act: Actor) -> Step:
        """Continue the running episodes for one step. Call this inside `plain_modes`."""
        envs, ledger = self.envs, self._ledger
        for copy, tensor in self._moves:
            copy.copy_(tensor)
        action, sample = act()
        idle, episodes = envs.idle, []
        ledger.steps += 1
        try:
            rewards, endings = envs.step(action)
            ledger.add(rewards, envs.unscaled)
            self._checker.check_outcome(rewards, endings)
            if endings or idle:
                episodes = [ledger.finish(ending.row, ending.info) for ending in endings]
                rejoined = list(set(idle).difference(envs.idle))
                for row in rejoined:
                    ledger.finish(row, {})  # the steps for which it was idle belong to no episode
                self._begin(rejoined + [ending.row for ending in endings])
            self._checker.check_seen(self.arrays)
        except BadValue as error:
            raise ledger.located(error) from None
        return Step(sample, rewards, endings, episodes, idle)

    def _begin(self, rows: list[int]) -> None:
        """Clear the state of `rows`. Let an idle row draw any action if it has none, as may be so after its episode."""
        if rows and self.state:
            self.state.clear(rows)
        if self.envs.idle and self.envs.mask_source:
            stuck = self.envs.masks.stuck(self.arrays[-1]).tolist()
            self.arrays[-1][[row for row in self.envs.idle if stuck[row]]] = True

    def play(self, act: Actor, max_steps: int, after_step: Callable[[Step], None] = lambda step: None) -> list[Episode]:
        """After `reset(seed, only)`, play the episode in each of those to its end, or cut it off at `max_steps`."""
        seats = self.envs.seats
        stays: dict[int, list[Episode]] = {row // seats: [] for row in self.envs.live}
        running = set(stays)
        with self.plain_modes():
            while running and self._ledger.steps < max_steps:
                after_step(step := self.step(act))
                for ending, episode in zip(step.endings, step.episodes, strict=True):
                    stays[ending.row // seats].append(episode)
                    running -= {ending.row // seats} if ending.is_last else set()
        for row in self.envs.live:
            stays[row // seats].append(self._ledger.finish(row, {})._replace(capped=True))
        return [*map(Episode.mean, stays.values())]

    def collect(self, act: Actor, n_steps: int) -> Rollout:
        """Continue the running episodes for `n_steps` steps of each environment."""
        envs = self.envs
        seen = [tensor.new_empty(n_steps + 1, *tensor.shape) for tensor in envs.seen]
        copies = [(writable(tensor), array) for tensor, array in zip(seen, self.arrays, strict=True)]
        steps = []
        with self.plain_modes():
            for index in range(n_steps):
                for history, current in copies:
                    history[index] = current
                steps.append(self.step(act))
        for history, current in copies:
            history[n_steps] = current
        seen = [history.to(kept_dtype(history.flatten(0, 1), self.dtype)) for history in seen]
        finals = [ending.final for step in steps for ending in step.endings]
        last = [history.new_empty(len(finals), *history.shape[2:]) for history in seen]
        for field, history in enumerate(map(writable, last)):
            for index, final in enumerate(finals):
                history[index] = final[field]
        samples = [step.sample for step in steps]
        action = torch.stack(samples) if isinstance(samples[0], Tensor) else torch.from_numpy(np.array(samples))
        cycle, (observation, mask), ends = vars(Cycle.of(steps, envs)), self.split(seen), self.split(last)
        return Rollout(
            **cycle, observation=observation, mask=mask, action=action, final_observation=ends[0], final_mask=ends[1]
        )

    def account(self, trace: Trace, infos: Mapping[str, Sequence[float]]) -> Rollout:
        """Check and count steps that led to what the environments show now. `infos` has a value for each ending."""
        seen = [torch.cat([steps, now[None]]) for steps, now in zip(trace.seen, self.envs.seen, strict=True)]
        rewards, done = on_host(trace.reward, np.float64), on_host(trace.done, bool)
        finals = [field[trace.done] for field in trace.final]
        try:
            check_unchanged(self.envs.leaves, [codes.flatten() for codes in trace.changed])
            self._checker.check_outcome(rewards.ravel(), [])
            self._checker.check_seen([writable(field) for field in finals], acts=False)
            self._checker.check_seen([writable(field.flatten(0, 1)) for field in seen])
        except BadValue:
            self._name_first_fault(trace, rewards, seen)
            raise
        episodes = self._ledger.add_many(rewards, done, infos)
        ends = trace.reward.to(self.dtype), trace.terminated, trace.done & ~trace.terminated
        return Rollout(*ends, None, episodes, done.size, *self.split(seen), trace.sample, *self.split(finals))

    def _name_first_fault(self, trace: Trace, rewards: Array, seen: list[Tensor]) -> None:
        """Check the steps one by one, so that the error is the one that `step` would have raised."""
        try:
            for time, done in enumerate(trace.done):
                self._ledger.steps += 1
                rows = done.nonzero().flatten().tolist()
                check_unchanged(self.envs.leaves, [codes[time] for codes in trace.changed])
                endings = [Ending(row, True, [field[time, row] for field in trace.final], {}) for row in rows]
                self._checker.check_outcome(rewards[time], endings)
                for row in rows:
                    self._ledger.finish(row, {})
                self._checker.check_seen([field[time + 1] for field in seen])
        except BadValue as error:
            raise self._ledger.located(error) from None

    def state_dict(self) -> dict[str, Any]:
        """The episodes in progress, as plain data."""
        own = {"seen": self.envs.seen, "idle": self.envs.idle, "carry": tensors_of(self.state and self.state.carry)}
        return {"envs": self.envs.state(), **self._ledger.state_dict(), **pack(own)}

    def load_state_dict(self, state: Mapping[str, Any], obstacle: str | None = None) -> None:
        """After a reset, go on with saved episodes. Given an `obstacle`, load only what environments save themselves.

        Raises:
            NotRestored: The environments need another reset.
        """
        envs, saved = self.envs, state["envs"]
        if len(state["ages"]) != envs.num_envs:
            obstacle = obstacle or "the number of environments has changed"
        with self.plain_modes():
            returns = envs.restore([saved[row % len(saved)] for row in range(envs.num_envs)], episodes=not obstacle)
        if obstacle:
            raise NotRestored(obstacle)
        rows = list(returns)
        for now, then in zip(envs.seen, state["seen"], strict=True):
            shown = now[rows].cpu().to(then.dtype)  # format 1 may hold float64 observations as float32
            if not torch.equal(shown, then[rows]) or any(returns[r] != state["returns"][r] for r in rows):
                raise NotRestored("playing them again gave other results")
            now.copy_(then)
        envs.idle = list(state["idle"])
        self._ledger.load_state_dict(state)
        if self.state:
            parts = iter(state.get("carry", ()))
            self.state.carry = tree_map(lambda part: next(parts).to(part), self.state.carry)

    def split(self, fields: Sequence[Tensor]) -> tuple[Tree, Tensor | None]:
        """The observations and the masks in tensors that have the order of `Envs.seen`."""
        return nest(self.envs.observation_space, fields), fields[-1] if self.envs.mask_source else None

    def plain_modes(self) -> AbstractContextManager[Any]:
        """Leave autocast, `no_grad` and inference mode: some environments train networks themselves."""
        if torch.is_grad_enabled() and not torch.is_autocast_enabled(self.device.type):
            return nullcontext()
        modes = ExitStack()
        for mode in (torch.inference_mode(False), torch.enable_grad(), torch.autocast(self.device.type, enabled=False)):
            modes.enter_context(mode)
        return modes
