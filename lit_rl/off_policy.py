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

from lit_rl.algorithm import Algorithm
from lit_rl.arguments import Code, factory
from lit_rl.compiler import CompileChoice, Compiler
from lit_rl.engine import Clip, Loss, Stats, Update
from lit_rl.hooks import inside_fit
from lit_rl.networks.architecture import Architecture, Networks
from lit_rl.networks.normalizers import RewardNormalizer, average_batch_norm
from lit_rl.networks.policy import Policy
from lit_rl.networks.q_networks import follower
from lit_rl.optimizers import make_optimizer
from lit_rl.replay_explorer import ReplayExplorer
from lit_rl.returns import VALUE_ERRORS
from lit_rl.schedules import ScheduleLike
from lit_rl_datamodules import Collector, InputError, Replay, ReplayCycle, ReplayDataset, Transitions, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.pace import Counters, Pace, TrainFreq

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
        gradient_steps: Updates in a round. -1 makes one for each step that a rank collected for it.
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
    transient = (*Algorithm.transient, "replay", "_explorer", "_followers")
    training_arguments = (
        *("learning_rate", "critic_learning_rate", "priority_beta", "ent_coef", "action_noise"),
        *("optimizer", "optimizer_kwargs"),
    )
    fixed_arguments = (
        *("net_arch", "activation_fn", "layer_norm", "n_critics", "dueling"),
        *("critic_keys", "normalize_observations"),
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
        gradient_steps: Count = 1,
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
        self.buffer_size = checks.count("buffer_size", buffer_size)
        self.batch_size = checks.count("batch_size", batch_size, high=MAX_BATCH)
        self.gamma = checks.number("gamma", gamma, high=1)
        self.n_steps = checks.count("n_steps", n_steps, high=MAX_N_STEPS)
        self.tau = checks.number("tau", tau, high=1)
        self.pace = Pace(train_freq, gradient_steps, learning_starts)
        self.done = Counters()
        """How far the run is. Unlike `env_steps`, it advances within a cycle."""
        self.priority_alpha = checks.number("priority_alpha", priority_alpha, high=1) if prioritized_replay else None
        self.value_error = VALUE_ERRORS[checks.choice("value_loss", value_loss, *VALUE_ERRORS)]
        self.max_grad_norm = checks.limit("max_grad_norm", max_grad_norm)
        self.reward_normalizer = RewardNormalizer() if normalize_rewards else None
        self.optimizer_factory = factory("optimizer", optimizer, optimizer_kwargs)
        self.add_schedule("learning_rate", learning_rate)
        if prioritized_replay:
            rising = {"kind": "linear", "start": 0.4, "end": 1.0}
            self.add_schedule("priority_beta", rising if priority_beta is None else priority_beta)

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
        return noise if like.is_cpu and like.dtype is noise.dtype else noise.to(like, non_blocking=True)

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
                stats = self.update(batch)
                if (errors := stats.pop("td_error", None)) is not None:
                    replay.reprioritise(errors)
                elif self.priority_alpha is not None:
                    raise InputError("`prioritized_replay` needs a [B] `td_error` in the loss's statistics.")
                history.append(stats)
                if max_steps >= 0 and self.global_step >= max_steps:
                    break
        self.report.means(history)
        average_batch_norm(self)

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

    def dataset(self, collector: Collector) -> ReplayDataset:
        trainer, envs = self.trainer, collector.envs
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
        self.steps_per_tick = envs.num_envs * trainer.world_size
        self._explorer = ReplayExplorer(self, collector, self.replay)
        return ReplayDataset(
            *(collector, self._explorer, self.replay, self.pace, self.done, self.rng, self.batch_size),
            total_steps=self.total_timesteps,
            epoch_ticks=self.task.cycles_per_epoch(self.total_timesteps, self.steps_per_tick),
            world_size=trainer.world_size,
        )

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
