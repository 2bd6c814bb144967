"""What the algorithms that learn from replay share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rl.core import limits
from lit_rl.core.acting import Acting
from lit_rl.core.algorithm import Algorithm, inside_fit
from lit_rl.core.arguments import Converted, Kind, SharedSize, Size, argument, takes_arguments
from lit_rl.core.schedules import ScheduleLike, check_share
from lit_rl.core.shared_arguments import MAX_SEQUENCE, MemoryArguments, ValueArguments
from lit_rl.engine import Clip, Loss, Stats, Update
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.engine.optimizers import make_optimizer
from lit_rl.networks.base import Networks
from lit_rl.networks.blocks import layer_norm_blocks
from lit_rl.networks.modes import average_batch_norm
from lit_rl.networks.reward_unit import raised_unit, reward_unit
from lit_rl.networks.targets import Targets
from lit_rl.off_policy.explorer import ReplayExplorer
from lit_rl.runs.continuation import is_dev_run
from lit_rl_datamodules import Collector, InputError, Replay, ReplayCycle, ReplayDataset, Transitions, checks
from lit_rl_datamodules.replay.hindsight import Hindsight, Relabelling, check_hindsight
from lit_rl_datamodules.replay.n_step import NStep
from lit_rl_datamodules.replay.pace import MAX_GRADIENT_STEPS, Counters, Pace, TrainFreq, check_train_freq
from lit_rl_datamodules.replay.samplers import PrioritizedSampler, Sampler, UniformSampler
from lit_rl_datamodules.replay.sequences import Sequences
from lit_rl_datamodules.replay.storage import Fields
from lit_rl_datamodules.support.ranks import gather


class Objective(NamedTuple):
    """A loss of normalised `Transitions` and further inputs, and what it trains."""

    loss: Loss
    networks: Mapping[str, nn.Module]
    """Each under the name by which its gradient's norm is logged."""
    schedule: str = "learning_rate"


@takes_arguments
class OffPolicy[N: Networks[Any]](MemoryArguments, ValueArguments, Algorithm):
    """Collects into a replay buffer and learns from its minibatches.

    A subclass defines `build`, which makes `self.networks` from `self.architecture`, and `objectives`, `update` and
    `exploration_noise`. It may define `targets` and `sampler`.
    """

    whole_networks: ClassVar[dict[str, str]] = {"qf": "q_network"}
    saved_counts: ClassVar[dict[str, Any]] = Algorithm.saved_counts | {"reward_unit": None}
    transient = (*Algorithm.transient, "replay", "minibatches", "_explorer", "_targets")
    late_metrics = (
        *("critic_loss", "q_value", "actor_loss", "entropy", "ent_coef"),
        *("grad_norm", "critic_grad_norm", "ent_coef_grad_norm"),
    )

    buffer_size: Size = argument(default=1_000_000, check=checks.count, kind=Kind.BETWEEN_RUNS)
    """Observations that each rank's replay buffer keeps: one a step, and one more an episode."""
    learning_starts: Size = argument(default=1000, check=checks.count, low=0, kind=Kind.BETWEEN_RUNS)
    """Steps over all ranks that act at random. Updates begin after them."""
    batch_size: Size = argument(default=256, check=checks.count, high=2**24, kind=Kind.BETWEEN_RUNS)
    """Transitions in a minibatch."""
    gamma: ScheduleLike = argument(default=0.99, check=check_share, kind=Kind.BETWEEN_RUNS, training_only=True)
    """The discount. A schedule."""
    n_steps: Size = argument(default=1, check=checks.count, high=1000, kind=Kind.BETWEEN_RUNS)
    """Steps of real rewards in a target."""
    tau: float = argument(default=0.005, check=checks.number, high=1, kind=Kind.LIVE)
    """How far a target network moves towards the live one. 1 copies it."""
    train_freq: TrainFreq = argument(default=1, check=check_train_freq, kind=Kind.BETWEEN_RUNS)
    """Steps of each environment between rounds of updates, or `(n, "episode")`."""
    gradient_steps: SharedSize = argument(
        default=None, size=1, check=checks.optional_count, low=-1, high=MAX_GRADIENT_STEPS, kind=Kind.BETWEEN_RUNS
    )
    """Updates in a round. By default one for each rank, so that more ranks learn as much from a step. -1 makes one for
    each step that a rank collected for it."""
    prioritized_replay: bool = argument(default=False)
    """Sample in proportion to a power of each transition's last error."""
    priority_alpha: float = argument(default=0.6, check=checks.number, high=1)
    """That power."""
    priority_beta: ScheduleLike | None = argument(default=None, training_only=True)
    """How far importance weights undo the bias. A schedule, by default from 0.4 to 1."""
    hindsight: Converted[bool | dict[str, Any], Relabelling | None] = argument(default=False, check=check_hindsight)
    """Also learn from each step as if its goal had been one that the episode reached. True stands for
    `{n_sampled_goal: 4, goal_selection_strategy: future}`."""
    sequence_length: Size = argument(default=16)
    """Consecutive steps that are learned from together."""
    burn_in: Size = argument(default=16, check=checks.count, low=0, high=MAX_SEQUENCE)
    """Steps before those, which only fill the memory. Nothing earlier can be learned to matter."""
    layer_norm: bool = argument(default=False, kind=Kind.WEIGHTS)
    """Put LayerNorm before the activations of the networks that give values."""

    def use_arguments(self) -> None:
        self.networks: N
        self.counters = Counters()
        self.reward_unit: float | None = None
        """What rewards are divided by without a normaliser. The first that are not 0 set it. A huge one raises it."""
        super().use_arguments()
        self.schedules.put("gamma", self.gamma)
        if self.recurrent and self.hindsight:
            raise InputError("`hindsight` cannot be used with `recurrent`, whose memory would hold the old goal.")
        if self.residual:
            self.refuse_unused({"layer_norm": "with `residual`, whose blocks have it already"})
        if self.prioritized_replay:
            rising = {"kind": "linear", "start": 0.4, "end": 1.0}
            self.add_schedule("priority_beta", rising if self.priority_beta is None else self.priority_beta)
        else:
            self.refuse_unused(dict.fromkeys(("priority_alpha", "priority_beta"), "without `prioritized_replay`"))

    def architecture_options(self) -> dict[str, Any]:
        return super().architecture_options() | {"blocks": {"qf": layer_norm_blocks} if self.layer_norm else {}}

    # What an algorithm defines

    @abstractmethod
    def objectives(self) -> Sequence[Objective]:
        """Each gets an optimiser, and becomes one of `self.updates`."""

    @abstractmethod
    def update(self, batch: Transitions) -> Stats:
        """Learn from one minibatch. Return scalars to log, and the [B] `td_error` of `td_loss`."""

    @abstractmethod
    def exploration_noise(self, last: NDArray[Any]) -> NDArray[Any]:
        """The head's [N, ...] noise for the next step, drawn from `self.rng` into the array `last`."""

    def targets(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        """Each target network with the live one that `move_targets` moves it towards."""
        return []

    def sampler(self, replay: Replay) -> Sampler:
        """What chooses the transitions of each minibatch."""
        if self.prioritized_replay:
            return PrioritizedSampler(replay, self.priority_alpha, partial(self.scheduled_now, "priority_beta"))
        return UniformSampler(replay)

    # What it can use

    def td_loss(self, value: Tensor, next_value: Tensor, batch: Transitions) -> tuple[Tensor, Stats]:
        """The error of [n_critics, B] values against the targets that the [B] `next_value` gives."""
        target = (batch.reward + batch.discount * next_value).detach().expand_as(value)
        error = self.value_error(value, target, reduction="none")
        loss = (error if batch.weight is None else error * batch.weight).mean(1).sum()
        return loss, {"critic_loss": loss, "q_value": value.mean(), "td_error": (value - target).abs().mean(0)}

    def in_rewards(self, value: Tensor) -> Tensor:
        return super().in_rewards(value) * (self.reward_unit or 1)

    def move_targets(self, times: int = 1) -> None:
        self._targets.move(self.tau, times)

    def normal_noise(self, like: Tensor) -> Tensor:
        """Standard Gaussian noise for a loss, which cannot draw its own once it is compiled."""
        noise = torch.from_numpy(self.rng.standard_normal(like.shape, np.float32))
        if like.is_cpu and like.dtype is noise.dtype:
            return noise
        return noise.to(like, non_blocking=like.is_cuda)  # only CUDA has read the source by the time this returns

    def scheduled_now(self, name: str) -> float:
        """A schedule's value for the next step."""
        return self.schedules[name](max(0.0, 1 - self.counters.steps / self.total_timesteps))

    # The cycle

    @inside_fit
    def learn(self, cycle: ReplayCycle) -> None:
        self._explorer.prepare()
        self._targets = Targets(self.targets())  # anew, since a callback may have moved the weights
        history, trainer, counters, scheduled_at = [], self.trainer, self.counters, -1
        max_steps = trainer.max_steps
        with closing(cycle.__iter__()) as batches:
            for batch in batches:  # each is drawn once the environments have stepped as far as its update is due
                if counters.steps != scheduled_at:
                    self.schedules.apply(self.budget, trainer.optimizers)
                    scheduled_at = counters.steps
                stats = self.update(batch if self.reward_normalizer else self._in_reward_unit(batch))
                self.minibatches.feed_back(stats.pop("td_error", None))
                history.append(stats)
                if max_steps >= 0 and trainer.global_step >= max_steps:
                    break
        self.report.means(history)
        average_batch_norm(self)
        if self.reward_unit:  # one rank may have raised it
            self.reward_unit = max(gather([self.reward_unit]))

    def _in_reward_unit(self, batch: Transitions) -> Transitions:
        if not (unit := self.reward_unit or reward_unit(batch.reward)):
            return batch
        if (unit := raised_unit(unit, self._explorer.largest_reward)) != self.reward_unit:  # assigning is slow
            self.reward_unit = unit
        return batch if unit == 1 else batch._replace(reward=batch.reward / unit)

    def _normalized(self, loss: Loss, batch: Transitions, *inputs: Any) -> tuple[Tensor, Stats]:
        """Replay holds raw values, so that they meet today's statistics."""
        normalize, rewards = self.networks.normalize, self.reward_normalizer
        reward = batch.reward if rewards is None else rewards(batch.reward)
        observation, following = normalize(batch.observation), normalize(batch.next_observation)
        return loss(batch._replace(observation=observation, reward=reward, next_observation=following), *inputs)

    # Its parts

    @property
    def env_steps(self) -> int:
        return self.counters.steps

    @env_steps.setter
    def env_steps(self, steps: int) -> None:
        self.counters.steps = steps

    def count_steps(self, batch: Any) -> None:
        """The dataset has counted each step as it was taken."""

    def start_training(self) -> None:
        super().start_training()
        if self.env_steps < self.total_timesteps and not is_dev_run(self.trainer) and (reason := self.why_no_update()):
            rank_zero_warn(f"This run will make no update of the policy, because {reason}.")

    def why_no_update(self) -> str | None:
        """Why the run that starts now will leave the policy as it is, if it will."""
        return self.pace.why_no_update()

    def dataset(self, collector: Collector) -> ReplayDataset:
        self.pace = self._make_pace(collector.envs.num_envs)
        limits.check_minibatch(self.batch_size, self, self.device)
        action = self.policy.head.uniform(1, None, torch.Generator())[0]
        kept = {"notes": self.hindsight is not None, "ages": self.recurrent is not None}
        self.replay = Replay(Fields.of(collector.envs, action), self.buffer_size, self.trainer.num_devices, **kept)
        gamma = partial(self.scheduled_now, "gamma")
        self.minibatches = self._reader(collector)(self.sampler(self.replay), gamma(), self.n_steps)
        if self.prioritized_replay and not isinstance(self.minibatches.sampler, PrioritizedSampler):
            self.refuse_unused({"prioritized_replay": "unless `sampler` returns a `PrioritizedSampler`"})
        self.acting = Acting(self.policy, collector)
        self._explorer = ReplayExplorer(
            self.acting,
            self.minibatches,
            self.networks,
            self.reward_normalizer,
            gamma,
            self.pace,
            self.generator,
            draw_noise=self.exploration_noise,
            before_step=self._run.between_steps,
        )
        epoch_ticks = self.data_source.cycles_per_epoch(self.total_timesteps, self.pace.steps_per_tick)
        return ReplayDataset(collector, self._explorer, self.replay, self._draw, self.pace, epoch_ticks)

    def _draw(self) -> Transitions:
        self.minibatches.discount_by(self.scheduled_now("gamma"))
        return self.minibatches.sample(self.batch_size, self.rng)

    def _reader(self, collector: Collector) -> Callable[[Sampler, float, int], NStep]:
        """What turns a sampler's choices into minibatches."""
        if self.recurrent:
            rows = (self.burn_in + self.sequence_length) * math.ceil(self.batch_size / self.sequence_length)
            limits.check_sequences(rows, collector.envs.seen, self.recurrent_size, self.device)
            return partial(Sequences, self.sequence_length, self.burn_in)
        return partial(Hindsight, self.hindsight, collector.envs) if self.hindsight else NStep

    def _make_pace(self, num_envs: int) -> Pace:
        ranks, first, total = self.trainer.world_size, self.env_steps, self.total_timesteps
        self.counters = Counters(steps=first, steps_at_target=first, first_step=first)
        # A round has the steps of all ranks, so by default it has an update for each rank.
        updates = ranks if "gradient_steps" in self.default_sizes else self.gradient_steps
        pace = Pace(self.train_freq, updates, self.learning_starts, total, num_envs, ranks, self.counters)
        limits.check_round("train_freq", pace.every * (1 if pace.by_episode else pace.steps_per_tick), total)
        if is_dev_run(self.trainer):  # its one cycle should reach an update
            self.counters.first_step, self.counters.waited = -self.learning_starts - 1, pace.every * ranks
        return pace

    def run_state_dict(self) -> dict[str, Any]:
        return super().run_state_dict() | {
            "replay": self.replay.state_dict(),
            **self.minibatches.state_dict(),
            "explorer": self._explorer.state_dict(),
            "done": dict(vars(self.counters)),  # saved runs have the counters under this key
        }

    def load_run_state(self, state: Mapping[str, Any], continues: bool) -> None:
        super().load_run_state(state, continues)
        # The weights' own count decides. Earlier versions saved counters that were ahead of it after an error.
        steps_at_target = min(state["done"]["steps_at_target"], self.env_steps)
        vars(self.counters).update(state["done"], steps=self.env_steps, steps_at_target=steps_at_target)
        self.replay.load_state_dict(state["replay"])
        self.minibatches.load_state_dict(state)
        self._explorer.load_state_dict(state["explorer"], continues)

    def planned_updates(self) -> float:
        ticks = (self.total_timesteps - self.learning_starts) / self.pace.steps_per_tick
        return ticks * self.pace.updates_per_tick() * len(self.objectives())

    def configure_optimizers(self) -> list[Optimizer]:
        optimizers = []
        for _, networks, schedule in self.objectives():
            group = schedule, [parameter for network in networks.values() for parameter in network.parameters()]
            rate = self.schedules[schedule](1.0)
            optimizers.append(make_optimizer(self.optimizer_factory, [group], rate, self.adam_defaults))
        return optimizers

    def configure_updates(self, compiler: Compiler) -> Sequence[Update]:
        given, updates = self.optimizers(), []
        optimizers: Any = given if isinstance(given, list) else [given]
        for (loss, networks, _), optimizer in zip(self.objectives(), optimizers, strict=True):
            clips = [Clip(name, [*network.parameters()], self.max_grad_norm) for name, network in networks.items()]
            trains = [*networks.values()]
            updates.append(Update(self, partial(self._normalized, loss), optimizer, clips, compiler, trains))
        return updates
