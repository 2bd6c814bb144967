"""The loop between a policy and a batch of environments."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.base import Ending, Envs
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.rollout import Cycle, Episode, Rollout, Step, Trace
from lit_rl_datamodules.spaces import Tree, nest
from lit_rl_datamodules.spaces.conversion import BadValue
from lit_rl_datamodules.spaces.precision import check_precision, kept_dtype
from lit_rl_datamodules.spaces.values import check_unchanged, value_checks
from lit_rl_datamodules.support.arrays import Array, on_host, writable
from lit_rl_datamodules.support.packing import pack

type Actor = Callable[[], Sequence[Array]]
"""Returns the [N, ...] samples to store and the actions to take, for what `Collector.inputs` hold now.

It is called once a step, in order, so it may carry state. Gradients are enabled around it.
"""


class Collector:
    """Steps environments, checks what they return and keeps count of their episodes.

    Args:
        envs: The environments.
        device: Where the actor wants its inputs.
        dtype: The actor's floating-point type.
    """

    def __init__(self, envs: Envs, device: torch.device, dtype: torch.dtype) -> None:
        self.envs, self.device, self.dtype = envs, device, dtype
        self._checks = value_checks(envs.observation_space)
        self._max_reward = min(torch.finfo(dtype).max, 1e150)
        """What the actor's floats can hold, and what can be squared."""
        self.on_new_episodes: list[Callable[[], None]] = []
        """Called after a reset. Whatever stores steps must then count the episodes in progress as truncated."""
        envs.dtype, envs.device = dtype, device

    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        """Start new episodes: see `Envs.reset`."""
        envs = self.envs
        self._steps, self._starts = 0, [0] * envs.num_envs
        with self.plain_modes():
            try:
                envs.reset(seed, only)
            except BadValue as error:
                self._fail(error.row, str(error))
            moved = [tensor.to(self.device) for tensor in envs.seen]  # inference mode would forbid writing to them
        for leaf, rows in zip(envs.leaves, envs.seen, strict=False):
            check_precision(leaf, rows, self.device)
        self.arrays = [writable(tensor) for tensor in envs.seen]
        """Handles on `envs.seen`."""
        self._moves = [(copy, tensor) for copy, tensor in zip(moved, envs.seen, strict=True) if copy is not tensor]
        self.inputs = self.split(moved)
        """The observations and masks on the actor's device. Until the next reset, steps overwrite them."""
        self._returns = np.zeros(envs.num_envs)
        self._unscaled: NDArray[np.float64] | None = None
        """The returns to report, if wrappers rescale the rewards for the learner."""
        self._idle = [] if only is None else sorted(set(range(envs.num_envs)) - set(only))
        """The rows whose next step counts for nothing."""
        self._free_idle()
        self._check_seen(self.arrays)
        for notify in self.on_new_episodes:
            notify()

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
        (observation, mask), (final_observation, final_mask) = self.split(seen), self.split(last)
        return Rollout(
            **vars(Cycle.of(steps, envs)),
            observation=observation,
            mask=mask,
            action=action,
            final_observation=final_observation,
            final_mask=final_mask,
        )

    def account(self, trace: Trace, infos: Mapping[str, Sequence[float]]) -> Rollout:
        """Check and count steps that led to what the environments show now. `infos` has a value for each ending."""
        seen = [torch.cat([steps, now[None]]) for steps, now in zip(trace.seen, self.envs.seen, strict=True)]
        rewards, done = on_host(trace.reward, np.float64), on_host(trace.done, bool)
        (times, rows), first = done.nonzero(), self._steps
        finals = [field[trace.done] for field in trace.final]
        self._check_stored(trace.changed, done)
        self._check_trace(rewards, done, [writable(field) for field in seen], [*map(writable, trace.final)])
        episodes, counted = [], [0] * self.envs.num_envs
        for index, (time, row) in enumerate(zip(times.tolist(), rows.tolist(), strict=True)):
            self._returns[row] += rewards[counted[row] : time + 1, row].sum()
            self._steps, counted[row] = first + time + 1, time + 1
            episodes.append(self._finish(row, {key: values[index] for key, values in infos.items()}))
        self._returns += rewards.sum(0, where=np.arange(len(rewards))[:, None] >= counted)
        self._steps = first + len(rewards)
        ends = trace.reward.to(self.dtype), trace.terminated, trace.done & ~trace.terminated
        return Rollout(*ends, None, episodes, done.size, *self.split(seen), trace.sample, *self.split(finals))

    def _check_stored(self, changed: Sequence[Tensor], done: NDArray[np.bool_]) -> None:
        """Name the first step at which storing changed one of a tensor task's values."""
        try:
            check_unchanged(self.envs.leaves, [codes.flatten() for codes in changed])
        except BadValue as error:
            time, row = divmod(error.row, self.envs.num_envs)
            if (ends := np.flatnonzero(done[:time, row])).size:
                self._starts[row] = self._steps + int(ends[-1]) + 1
            self._steps += time + 1
            self._fail(row, str(error))

    def _check_trace(self, rewards: Array, done: Array, seen: list[Array], finals: list[Array]) -> None:
        """If any value is bad, go through the steps as `step` would have, which fails at the first."""
        fits = (np.abs(rewards) <= self._max_reward).all()
        good = all(passes(fields[field]) for field, _, passes in self._checks for fields in (seen, finals))
        if good and fits and not (self.envs.mask_source and self.envs.masks.stuck(seen[-1]).any()):
            return
        for time, ended in enumerate(done):
            self._steps += 1
            rows = ended.nonzero()[0].tolist()
            self._check_step(rewards[time], [Ending(row, True, [f[time, row] for f in finals], {}) for row in rows])
            for row in rows:
                self._finish(row, {})
            self._check_seen([field[time + 1] for field in seen])

    def step(self, act: Actor) -> Step:
        """Continue the running episodes for one step. Call this inside `plain_modes`."""
        sample, rewards, endings = self._step(act)
        idle = self._idle
        for row in idle:
            self._finish(row, {})
        episodes = [self._finish(ending.row, ending.info) for ending in endings] if endings else []
        if self.envs.pauses_after_end:
            self._idle = [ending.row for ending in endings]
            self._free_idle()
        self._check_seen(self.arrays)
        return Step(sample, rewards, endings, episodes, idle)

    def play(self, act: Actor, rows: Sequence[int], max_steps: int) -> list[Episode]:
        """After `reset(seed, rows)`, play the episode in each of `rows` to its end."""
        with self.plain_modes():
            episodes = {row: ending for _, ended in self.episodes(act, max_steps) for row, ending in ended.items()}
        return [episodes.get(row) or self.cut_off(row) for row in rows]

    def cut_off(self, row: int) -> Episode:
        """The episode in `row` as far as it has come."""
        return self._finish(row, {})._replace(capped=True)

    def episodes(self, act: Actor, max_steps: int) -> Iterator[tuple[NDArray[np.float64], dict[int, Episode]]]:
        """After `reset(seed, rows)`, each step's rewards and the episodes of `rows` that it ended, until all have."""
        idle = set(self._idle)
        for _ in range(max_steps):
            _, rewards, endings = self._step(act)
            ended = {end.row: self._finish(end.row, end.info) for end in endings if end.row not in idle}
            idle.update(ended)
            self._idle += ended
            yield rewards, ended
            if len(idle) == self.envs.num_envs:
                return
            self._free_idle()
            self._check_seen(self.arrays)

    def state_dict(self) -> dict[str, Any]:
        """The episodes in progress, as plain data."""
        own = {"seen": self.envs.seen, "returns": self._returns.tolist(), "idle": self._idle}
        if self._unscaled is not None:
            own["unscaled"] = self._unscaled.tolist()
        return {"envs": self.envs.state(), "ages": [self._steps - start for start in self._starts], **pack(own)}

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
        self._returns[:], self._idle = state["returns"], list(state["idle"])
        self._unscaled = np.array(state["unscaled"]) if "unscaled" in state else None
        self._starts = [self._steps - age for age in state["ages"]]

    def _step(self, act: Actor) -> tuple[Array, NDArray[np.float64], list[Ending]]:
        for copy, tensor in self._moves:
            copy.copy_(tensor)
        sample, action = act()
        self._steps += 1
        try:
            rewards, endings = self.envs.step(action)
        except BadValue as error:
            if error.at_reset:
                self._starts[error.row] = self._steps
            self._fail(error.row, str(error))
        if (unscaled := self.envs.unscaled) is not None:
            self._unscaled = unscaled + (self._returns if self._unscaled is None else self._unscaled)
        self._returns += rewards
        self._check_step(rewards, endings)
        return sample, rewards, endings

    def _check_step(self, rewards: NDArray[np.float64], endings: list[Ending]) -> None:
        if not math.sqrt(rewards.dot(rewards)) <= self._max_reward:
            row = int(np.abs(np.nan_to_num(rewards, nan=math.inf)).argmax())
            if not abs(reward := rewards[row]) <= self._max_reward:
                why = f", which is too large for {self.dtype}" if math.isfinite(reward) else ""
                self._fail(row, f"reward is {reward}{why}")
        for ending in endings:
            for field, problem, passes in self._checks:
                if not passes(ending.final[field]):
                    self._fail(ending.row, problem)

    def _finish(self, row: int, info: dict[str, float]) -> Episode:
        returns = self._returns if self._unscaled is None else self._unscaled
        episode = Episode(float(returns[row]), self._steps - self._starts[row], info)
        returns[row] = self._returns[row] = 0.0
        self._starts[row] = self._steps
        return episode

    def _free_idle(self) -> None:
        """Let an idle row draw any action if it has no legal one, as may be so at an episode's end."""
        if self._idle and self.envs.mask_source:
            stuck = self.envs.masks.stuck(self.arrays[-1]).tolist()
            self.arrays[-1][[row for row in self._idle if stuck[row]]] = True

    def _check_seen(self, arrays: Sequence[Array]) -> None:
        for field, problem, passes in self._checks:
            if not passes(arrays[field]):
                self._fail([bool(passes(row)) for row in arrays[field]].index(False), problem)
        if self.envs.mask_source and (stuck := self.envs.masks.stuck(arrays[-1])).any():
            self._fail(stuck.tolist().index(True), "the action mask allows no action, but the episode has not ended")

    def _fail(self, row: int, problem: str) -> NoReturn:
        step = self._steps - self._starts[row]
        place = f"{self.envs.name} (environment {row}), at step {step} of its episode"
        raise InputError(f"{place}: {problem.removesuffix('.')}.") from None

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
