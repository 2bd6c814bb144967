"""Whole episodes, several for each instance, of a tensor task or of Gymnasium environments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl_datamodules.adapters.base import MAX_STEPS
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.collector import Collector
from lit_rl_datamodules.collection.rollout import Step
from lit_rl_datamodules.collection.state import EpisodeState, PolicyLike, State
from lit_rl_datamodules.spaces import Space, Tree, tensors_of, tree_map
from lit_rl_datamodules.spaces.masks import MASK_KEY, MaskFormat
from lit_rl_datamodules.tasks.base import Batch, TensorTask, check_outcome, choose, column_major, device_of, rows_of


class Turn(NamedTuple):
    """One step of `B * G` episodes."""

    observation: Tree
    """Its changing part."""
    mask: Tensor | None
    sample: Tensor
    action: Tensor
    reward: Tensor
    """0 where the episode had ended before."""
    live: Tensor


class Grouping(NamedTuple):
    """How the episodes of an instance come to differ."""

    size: int
    generator: torch.Generator
    distinct: bool = False
    """Each starts with another legal action, as far as there are enough."""
    greedy: bool = False

    def starts(self, mask: Tensor | None, rows: int, space: Space, device: torch.device) -> Tensor:
        """From the first masks of `rows` instances, [rows, size, choices] masks that leave each episode one action."""
        if not isinstance(space, spaces.Discrete):
            raise InputError(f"Distinct starts need Discrete actions, not {space}. Sample the groups instead.")
        mask = torch.ones(rows, int(space.n), dtype=torch.bool, device=device) if mask is None else mask
        order = (torch.rand(mask.shape, generator=self.generator).to(device) + ~mask * 2).argsort(1)
        first = order.gather(1, torch.arange(self.size, device=device) % mask.sum(1, keepdim=True).clamp(min=1))
        return (first.unsqueeze(-1) == torch.arange(mask.shape[1], device=device)) & mask.unsqueeze(1)


class TaskPlayer:
    """Plays a tensor task without a collector, since its episodes need no restarts and can have any number of rows."""

    def __init__(self, task: TensorTask, policy: PolicyLike) -> None:
        self.task, self.policy, self._masks = task, policy, MaskFormat(task.action_space)
        self._masked = self._masks.is_in(task.observation_space)
        self.encode: Callable[[Tree], Tree] = policy.encode
        self.advance: Callable[..., tuple[Any, ...]] = self._step
        """A step of the policy and of the task as one function. A compiled version may replace it, or `encode`."""

    def first_view(self, instance: Batch) -> tuple[Tree, Tensor | None]:
        """The constant part of the instances' observations, and their first masks."""
        constant, _, mask = self._view(instance, self.task.reset(instance))
        return constant, _flags(mask)

    def play(self, instance: Batch, grouping: Grouping) -> Iterator[Turn]:
        """The steps until every episode has ended. Consume them without gradients."""
        constant, first_mask = self.first_view(instance)
        encoding = self.encode(constant)
        rows, device = rows_of(instance) * grouping.size, device_of(instance)
        repeated = tree_map(lambda part: column_major(part.repeat_interleave(grouping.size, 0)), instance)
        # These copies have the strides of a step's results, so the first step needs no compiled graph of its own.
        state = tree_map(_own, self.task.reset(repeated))
        seen, mask = tree_map(_own, self._view(repeated, state)[1:])
        mask = _flags(mask)
        if grouping.distinct:
            mask = _own(grouping.starts(first_mask, rows_of(instance), self.task.action_space, device).flatten(0, 1))
        live, carry = torch.ones(rows, dtype=torch.bool, device=device), self.policy.zero_carry(rows)
        for step in range(self.task.max_steps or MAX_STEPS):
            if mask is not None and self._stuck(mask):
                raise InputError(f"{type(self.task).__name__}: the action mask at step {step} allows no action.")
            noise = None if grouping.greedy else self.policy.noise(rows, grouping.generator)
            inputs = State(encoding, carry), repeated, state, seen, mask, live, noise
            carry, state, view, outcome, goes_on = self.advance(*inputs)
            yield Turn._make([seen, mask, *outcome, live])
            seen, mask, live = view[0], _flags(view[1]), goes_on
            if not live.any():
                break
        else:
            if not self.task.max_steps:
                raise _endless(type(self.task).__name__)
        if constant:  # to save time, only one episode of each instance is checked
            first = tree_map(lambda part: part[:: grouping.size], (repeated, state))
            _check_constant(type(self.task).__name__, constant, self._view(*first)[0])

    def _step(
        self, policy_state: State, instance: Batch, state: Batch, seen: Tree, mask: Any, live: Tensor, noise: Any
    ) -> tuple[Any, ...]:
        action, sample, policy_state = self.policy.step(seen, mask, policy_state, noise)
        stepped, reward, terminated = self.task.step(instance, state, action)
        check_outcome(self.task, live.shape[0], reward, terminated)
        goes_on = live & ~terminated.bool()
        # An episode that has ended repeats its last step, in which all is still legal.
        state = tree_map(column_major, choose(goes_on, stepped, state))
        view = tree_map(column_major, self._view(instance, state)[1:])
        return policy_state.carry, state, view, (sample, action, torch.where(live, reward, 0.0)), goes_on

    def _view(self, instance: Batch, state: Batch) -> tuple[Tree, Tree, Tensor | None]:
        """The constant and the changing part of the observations, and the masks as the task gives them."""
        observation = self.task.observe(instance, state)
        return *self.policy.split(observation), observation[MASK_KEY] if self._masked else None

    def _stuck(self, mask: Tensor) -> bool:
        if self.task.action_space.shape == ():  # this suits instances of any size, and is ten times as fast
            return not mask.view(torch.uint8).amax(1).all()
        return bool(self._masks.stuck(mask).any())


def play_envs(
    collector: Collector, policy: PolicyLike, seed: int, grouping: Grouping
) -> tuple[Tree, list[Turn], Tensor]:
    """A group for each environment, which `seed` resets for each episode.

    Returns:
        The constant observations, the steps, and the [B, G] returns to report.
    """
    envs, passes, returns = collector.envs, [], []
    rows = range(envs.num_envs)
    collector.reset(seed, rows)
    first = tree_map(torch.clone, collector.inputs)
    constant, state = policy.split(first[0])[0], collector.keep_state_for(policy)
    starts = grouping.starts(first[1], len(rows), envs.action_space, collector.device) if grouping.distinct else None
    for index in range(grouping.size):
        if index:
            collector.reset(seed, rows)
        if not all(map(torch.equal, tensors_of(first), tensors_of(collector.inputs), strict=True)):
            raise InputError(
                f"{envs.name} starts differently from the same seed, so the episodes of a group cannot be compared. "
                "Its `reset` must call `super().reset(seed=seed)` and draw only from `self.np_random`."
            )
        start = None if starts is None else starts[:, index]
        turns, totals = _play_once(collector, policy, state, start, grouping.generator)
        passes.append(turns)
        returns.append(totals)
    return constant, side_by_side(passes, _interleave), torch.tensor(returns, dtype=collector.dtype).T


def _play_once(
    collector: Collector, policy: PolicyLike, state: EpisodeState, start: Tensor | None, generator: torch.Generator
) -> tuple[list[Turn], list[float]]:
    """The steps and the returns of one episode in each environment. The mask `start` replaces the first."""
    envs, turns = collector.envs, list[Turn]()
    constant = tree_map(torch.clone, policy.split(collector.inputs[0])[0])

    @torch.no_grad()
    def act() -> tuple[Tensor, Tensor]:
        observation, mask = collector.inputs
        now, changing = policy.split(observation)
        live = torch.ones(envs.num_envs, dtype=torch.bool, device=collector.device)
        live[envs.idle] = False
        _check_constant(envs.name, *tree_map(lambda part: part[live], (constant, now)))
        seen, mask = tree_map(torch.clone, (changing, mask))
        if start is not None:
            mask = start if not turns else torch.ones_like(start) if mask is None else mask
        action, sample = state.step(observation, mask, policy.noise(envs.num_envs, generator))
        turns.append(Turn(seen, mask, sample, action, live.new_zeros(envs.num_envs, dtype=collector.dtype), live))
        return action, sample

    def note_rewards(step: Step) -> None:
        turns[-1].reward.copy_(torch.from_numpy(step.reward).to(collector.dtype)).masked_fill_(~turns[-1].live, 0)

    episodes = collector.play(act, envs.step_cap, note_rewards)
    if any(episode.capped for episode in episodes):
        raise _endless(envs.name)
    return turns, [episode.total_reward for episode in episodes]


def _check_constant(name: str, first: Tree, now: Tree) -> None:
    for key in first:
        if not torch.allclose(first[key], now[key], rtol=1e-4, atol=1e-5):  # sums may round otherwise in another layout
            raise InputError(
                f"{name} changes observation[{key!r}] during an episode, but the attention policy encodes it only at "
                "the start. Put what changes in `node_state` or `context`, or choose an MLP with `net_arch`."
            )


def _flags(mask: Tensor | None) -> Tensor | None:
    """A mask as Booleans. The compiled step leaves this out, because its code for writing them is ten times slower."""
    return None if mask is None else mask.bool()


def _own(tensor: Tensor) -> Tensor:
    return column_major(tensor).clone()


def side_by_side(plays: Sequence[list[Turn]], join: Callable[..., Tensor]) -> list[Turn]:
    """One play with the rows of all, whose tensors `join` puts together. A shorter play repeats its last turn, idly."""
    for turns in plays:
        idle = turns[-1]._replace(reward=torch.zeros_like(turns[-1].reward), live=torch.zeros_like(turns[-1].live))
        turns.extend([idle] * (max(map(len, plays)) - len(turns)))
    return plays[0] if len(plays) == 1 else [tree_map(join, *same_step) for same_step in zip(*plays, strict=True)]


def _interleave(*parts: Tensor) -> Tensor:
    """`G` tensors of [B, ...] as one of [B * G, ...], in which the episodes of an instance are adjacent."""
    return torch.stack(parts, 1).flatten(0, 1)


def _endless(name: str) -> InputError:
    return InputError(f"An episode of {name} did not end within {MAX_STEPS:,} steps. Give it a time limit.")
