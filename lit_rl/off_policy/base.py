"""What the algorithms that learn from replay share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import Code, factory
from lit_rl.core.hooks import inside_fit
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine import Clip, Loss, Stats, Update
from lit_rl.engine.compile.compiler import CompileChoice, Compiler
from lit_rl.engine.optimizers import make_optimizer
from lit_rl.networks.architecture import Architecture, Networks
from lit_rl.networks.modes import average_batch_norm
from lit_rl.networks.normalizers import RewardNormalizer
from lit_rl.networks.policy import Policy
from lit_rl.networks.q_networks import follower
from lit_rl.networks.reward_unit import raised_unit, reward_unit
from lit_rl.off_policy.explorer import ReplayExplorer
from lit_rl.returns import VALUE_ERRORS
from lit_rl_datamodules import Collector, InputError, Replay, ReplayCycle, ReplayDataset, Transitions, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.replay.pace import MAX_GRADIENT_STEPS, Counters, Pace, TrainFreq, check_train_freq
from lit_rl_datamodules.support.ranks import gather

MAX_N_STEPS = 1000
MAX_BATCH = 2**24


class Objective(NamedTuple):
    """A loss of normalised `Transitions` and further inputs, and what it trains."""

    loss: Loss
    networks: Mapping[str, nn.Module]
    """Each under the name by which its gradient's norm is logged."""
    schedule: str = "learning_rate"


class OffPolicy[N: Networks[Any]](Algorithm):
    """Collects into a replay buffer and learns from its minibatches.

    A subclass sets `architecture`, and defines `build`, which makes `networks`, and `objectives`, `targets`,
    `update` and `exploration_noise`.

    Args:
        total_timesteps: Environment steps to train for over all ranks, rounded up to a whole `train_freq`.
        learning_rate: The optimiser's rate. A schedule.
        buffer_size: Observations that each rank's replay buffer keeps: one a step, and one more an episode.
        learning_starts: Steps over all ranks that act at random. Updates begin after them.
        batch_size: Transitions in a minibatch.
        gamma: The discount.
        n_steps: Steps of real rewards in a target.
        tau: How far a target network moves towards the live one. 1 copies it.
        train_freq: Steps of each environment between rounds of updates, or `(n, "episode")`.
        gradient_steps: Updates in a round. By default one for each rank, so that more ranks learn as much from a step.
            -1 makes one for each step that a rank collected for it.
        prioritized_replay: Sample in proportion to a power of each transition's last error.
        priority_alpha: That power.
        priority_beta: How far importance weights undo the bias. A schedule, by default from 0.4 to 1.
        value_loss: The squared error, or Huber's loss with a threshold of 1.
        max_grad_norm: The limit on each network's gradient norm. None turns clipping off.
        normalize_rewards: Divide rewards by the running deviation of the discounted return.
        optimizer: An optimiser class, or its name in `torch.optim`.
        optimizer_kwargs: Its keywords.
        compile: Compile the updates. "auto" does so for runs long enough to gain by it.
        num_threads: PyTorch's threads during the run. By default one for small networks.
    """

    architecture: Architecture
    networks: N
    gradient_steps: int
    transient = (*Algorithm.transient, "replay", "_explorer", "_followers")
    training_arguments = (
        *("learning_rate", "critic_learning_rate", "priority_beta", "ent_coef", "action_noise"),
        *("optimizer", "optimizer_kwargs"),
    )
    fixed_arguments = (
        *("net_arch", "activation_fn", "layer_norm", "n_critics", "dueling"),
        *("critic_keys", "normalize_observations"),
    )
    late_metrics = (
        *("critic_loss", "q_value", "actor_loss", "entropy", "ent_coef"),
        *("grad_norm", "critic_grad_norm", "ent_coef_grad_norm"),
    )

    def __init__(
        self,
        *,
        total_timesteps: Count = 100_000,
        learning_rate: ScheduleLike = 1e-3,
        buffer_size: Count = 1_000_000,
        learning_starts: Count = 1000,
        batch_size: Count = 256,
        gamma: float = 0.99,
        n_steps: Count = 1,
        tau: float = 0.005,
        train_freq: TrainFreq = 1,
        gradient_steps: Count | None = None,
        prioritized_replay: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: ScheduleLike | None = None,
        value_loss: Literal["mse", "huber"] = "mse",
        max_grad_norm: float | None = None,
        normalize_rewards: bool = False,
        optimizer: Code = "Adam",
        optimizer_kwargs: dict[str, Any] | None = None,
        compile: CompileChoice = "auto",
        num_threads: Count | None = None,
    ) -> None:
        super().__init__(total_timesteps=total_timesteps, compile=compile, num_threads=num_threads)
        setting, between_runs = self.setting, partial(self.setting, during_fit=False)
        self.buffer_size: int = between_runs("buffer_size", buffer_size, checks.count)
        self.batch_size: int = between_runs("batch_size", batch_size, checks.count, high=MAX_BATCH)
        self.gamma: float = between_runs("gamma", gamma, checks.number, high=1)
        self.n_steps: int = between_runs("n_steps", n_steps, checks.count, high=MAX_N_STEPS)
        self.tau = setting("tau", tau, checks.number, high=1)
        self.train_freq: TrainFreq = between_runs("train_freq", train_freq, check_train_freq)
        self.size_setting("gradient_steps", gradient_steps, default=1, low=-1, high=MAX_GRADIENT_STEPS)
        self.learning_starts: int = between_runs("learning_starts", learning_starts, checks.count, low=0)
        self.pace = self._pace(1)
        self.done = Counters()
        """How far the run is. Unlike `env_steps`, it advances within a cycle."""
        self.priority_alpha = checks.number("priority_alpha", priority_alpha, high=1) if prioritized_replay else None
        self.value_error = VALUE_ERRORS[checks.choice("value_loss", value_loss, *VALUE_ERRORS)]
        self.max_grad_norm: float | None = between_runs("max_grad_norm", max_grad_norm, checks.limit)
        self.reward_normalizer = RewardNormalizer() if normalize_rewards else None
        self.reward_unit: float | None = None
        """What rewards are divided by without a normaliser. The first that are not 0 set it. A huge one raises it."""
        self.optimizer_factory = factory("optimizer", optimizer, optimizer_kwargs)
        self.add_schedule("learning_rate", learning_rate)
        if prioritized_replay:
            rising = {"kind": "linear", "start": 0.4, "end": 1.0}
            self.add_schedule("priority_beta", rising if priority_beta is None else priority_beta)
        else:
            self.refuse_unused(dict.fromkeys(("priority_alpha", "priority_beta"), "without `prioritized_replay`"))

    # What an algorithm defines

    @abstractmethod
    def objectives(self) -> Sequence[Objective]:
        """Each gets an optimiser, and becomes one of `self.updates`."""

    @abstractmethod
    def targets(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        """Each target network with the live one that it follows."""

    @abstractmethod
    def update(self, batch: Transitions) -> Stats:
        """Learn from one minibatch. Return scalars to log, and the [B] `td_error` of `td_loss`."""

    @abstractmethod
    def exploration_noise(self, last: NDArray[Any]) -> NDArray[Any]:
        """The head's [N, ...] noise for the next step, drawn from `self.rng` into the array `last`."""

    # What it can use

    def td_loss(self, value: Tensor, next_value: Tensor, batch: Transitions) -> tuple[Tensor, Stats]:
        """The error of [n_critics, B] values against the targets that the [B] `next_value` gives."""
        target = (batch.reward + batch.discount * next_value).detach().expand_as(value)
        error = self.value_error(value, target, reduction="none")
        loss = (error if batch.weight is None else error * batch.weight).mean(1).sum()
        return loss, {"critic_loss": loss, "q_value": value.mean(), "td_error": (value - target).abs().mean(0)}

    def move_targets(self, times: int = 1) -> None:
        for follow in self._followers:
            follow(1 - (1 - self.tau) ** times)

    def normal_noise(self, like: Tensor) -> Tensor:
        """Standard Gaussian noise for a loss, which cannot draw its own once it is compiled."""
        noise = torch.from_numpy(self.rng.standard_normal(like.shape, np.float32))
        if like.is_cpu and like.dtype is noise.dtype:
            return noise
        return noise.to(like, non_blocking=like.is_cuda)  # only CUDA has read the source by the time this returns

    def scheduled_now(self, name: str) -> float:
        """A schedule's value for the next step."""
        return self.schedules[name](max(0.0, 1 - self.done.steps / self.total_timesteps))

    # The cycle

    @inside_fit
    def learn(self, cycle: ReplayCycle) -> None:
        self._explorer.prepare()
        self._followers = [follower(*pair) for pair in self.targets()]  # a callback may have moved the weights
        history = []
        steps, max_steps, replay = -1, self.trainer.max_steps, self.replay
        with closing(cycle.__iter__()) as minibatches:
            for batch in minibatches:
                if steps != (steps := self.done.steps):
                    self.apply_schedules(steps)
                stats = self.update(batch if self.reward_normalizer else self._in_reward_unit(batch))
                if (errors := stats.pop("td_error", None)) is not None:
                    replay.reprioritise(errors)
                elif self.priority_alpha is not None:
                    raise InputError("`prioritized_replay` needs a [B] `td_error` in the loss's statistics.")
                history.append(stats)
                if max_steps >= 0 and self.global_step >= max_steps:
                    break
        self.report.means(history)
        average_batch_norm(self)
        if self.reward_unit:  # one rank may have raised it
            self.reward_unit = max(gather([self.reward_unit]))

    def _in_reward_unit(self, batch: Transitions) -> Transitions:
        if not (unit := self.reward_unit or reward_unit(batch.reward)):
            return batch
        unit = self.reward_unit = raised_unit(unit, self._explorer.largest_reward)
        return batch if unit == 1 else batch._replace(reward=batch.reward / unit)

    def _normalized(self, loss: Loss, batch: Transitions, *inputs: Any) -> tuple[Tensor, Stats]:
        """Replay holds raw values, so that they meet today's statistics."""
        normalize, rewards = self.networks.normalize, self.reward_normalizer
        reward = batch.reward if rewards is None else rewards(batch.reward)
        observation, following = normalize(batch.observation), normalize(batch.next_observation)
        return loss(batch._replace(observation=observation, reward=reward, next_observation=following), *inputs)

    # Its parts

    @property
    def policy(self) -> Policy[Any]:
        return self.networks.policy

    def _pace(self, world_size: int) -> Pace:
        """A round has `world_size` times the steps of one rank, so by default it has as many times the updates."""
        updates = world_size if "gradient_steps" in self.default_sizes else self.gradient_steps
        return Pace(self.train_freq, updates, self.learning_starts)

    def why_no_update(self) -> str | None:
        if self.pace.gradient_steps == 0:
            return "`gradient_steps` is 0"
        if self.done.owed or self.pace.rounds_left(self.done, self.total_timesteps, self.steps_per_tick):
            return None
        return (
            f"updates begin after step {self.done.first_step + self.learning_starts:,} and the run ends at "
            f"{self.total_timesteps:,}. Raise `total_timesteps`, or lower `learning_starts` ({self.learning_starts:,})"
        )

    def dataset(self, collector: Collector) -> ReplayDataset:
        trainer, envs = self.trainer, collector.envs
        self.pace, self.steps_per_tick = self._pace(trainer.world_size), envs.num_envs * trainer.world_size
        self.check_round("train_freq", self.pace.every * (1 if self.pace.by_episode else self.steps_per_tick))
        self.check_minibatch(self.batch_size)
        action = self.policy.head.uniform(1, None, torch.Generator())[0]
        self.replay = Replay(
            envs, action, self.buffer_size, self.gamma, self.n_steps, self.priority_alpha, trainer.num_devices
        )
        if "priority_beta" in self.schedules:
            self.replay.beta = partial(self.scheduled_now, "priority_beta")
        self.replay.begin(collector.arrays)
        self.done = Counters(steps=self.env_steps, steps_at_target=self.env_steps, first_step=self.env_steps)
        if self.is_dev_run:  # its one cycle should reach an update
            self.done.first_step, self.done.waited = (
                -self.pace.learning_starts - 1,
                self.pace.every * trainer.world_size,
            )
        self._explorer = ReplayExplorer(self, collector, self.replay)
        return ReplayDataset(
            *(collector, self._explorer, self.replay, self.pace, self.done, self.rng, self.batch_size),
            total_steps=self.total_timesteps,
            epoch_ticks=self.task.cycles_per_epoch(self.total_timesteps, self.steps_per_tick),
            world_size=trainer.world_size,
        )

    def get_extra_state(self) -> dict[str, Any]:
        state = super().get_extra_state()
        return state and state | {"reward_unit": self.reward_unit}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        super().set_extra_state(state)
        self.reward_unit = state.get("reward_unit", 1.0)  # values that were saved without one are in plain rewards

    def rewind(self) -> None:
        super().rewind()
        self.reward_unit = None

    def run_state_dict(self) -> dict[str, Any]:
        own = {
            "replay": self.replay.state_dict(),
            "explorer": self._explorer.state_dict(),
            "done": dict(vars(self.done)),
        }
        return super().run_state_dict() | own

    def load_run_state(self, state: Mapping[str, Any], continues: bool) -> None:
        super().load_run_state(state, continues)
        # After an error inside a cycle, the counters are ahead of `env_steps`.
        steps_at_target = min(state["done"]["steps_at_target"], self.env_steps)
        vars(self.done).update(state["done"], steps=self.env_steps, steps_at_target=steps_at_target)
        self.replay.load_state_dict(state["replay"])
        self._explorer.load_state_dict(state["explorer"], continues)

    def planned_updates(self) -> float:
        ticks = (self.total_timesteps - self.pace.learning_starts) / self.steps_per_tick
        return ticks * self.pace.updates_per_tick(self.replay.envs.num_envs) * len(self.objectives())

    def configure_optimizers(self) -> list[Optimizer]:
        return [
            make_optimizer(
                self.optimizer_factory,
                [(schedule, [parameter for network in networks.values() for parameter in network.parameters()])],
                self.schedules[schedule](1.0),
            )
            for _, networks, schedule in self.objectives()
        ]

    def configure_updates(self, compiler: Compiler) -> Sequence[Update]:
        optimizers: Any = self.optimizers()
        return [
            Update(
                self,
                partial(self._normalized, loss),
                optimizer,
                [Clip(name, list(network.parameters()), self.max_grad_norm) for name, network in networks.items()],
                compiler,
                trains=list(networks.values()),
            )
            for (loss, networks, _), optimizer in zip(
                self.objectives(), optimizers if isinstance(optimizers, list) else [optimizers], strict=True
            )
        ]
