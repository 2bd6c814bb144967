"""Deep Q-Networks (Mnih et al. 2015, Nature 518)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_rl.core.arguments import Kind, Size, argument, takes_arguments
from lit_rl.core.schedules import Schedule, ScheduleLike
from lit_rl.core.shared_arguments import Code, Keywords, ValueLoss, optional_factory
from lit_rl.engine import Stats
from lit_rl.networks.heads import full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.off_policy_heads import EpsilonGreedy
from lit_rl.networks.q_networks import QNetworks
from lit_rl.off_policy import Objective, OffPolicy
from lit_rl_datamodules import InputError, Transitions, checks
from lit_rl_datamodules.replay.pace import TrainFreq
from lit_rl_datamodules.spaces import Space, Tree


@built_in
@takes_arguments
class DQN(OffPolicy[QNetworks]):
    """Deep Q-learning, for Discrete actions."""

    learning_rate: ScheduleLike = argument(default={"kind": "linear", "start": 2e-3}, former=1e-3)
    normalize_observations: bool = argument(default=True, former=False)
    buffer_size: Size = argument(default=100_000, former=1_000_000)
    batch_size: Size = argument(default=128, former=64)
    n_steps: Size = argument(default=3, former=1)
    tau: float = argument(default=1.0)
    train_freq: TrainFreq = argument(default=4)
    value_error: ValueLoss = argument(default="mse", former="huber", alias="value_loss")
    max_grad_norm: float | None = argument(default=10.0)
    target_update_interval: Size = argument(default=250, former=500, check=checks.count, kind=Kind.LIVE)
    """Environment steps, over all ranks, between moves of the target network."""
    exploration_initial_eps: float = argument(default=1.0, check=checks.number, high=1)
    """The first share of actions that are random."""
    exploration_final_eps: float = argument(default=0.01, former=0.05, check=checks.number, high=1)
    """The last share."""
    exploration_fraction: float = argument(default=0.1, check=checks.number, high=1)
    """The part of the run over which the share goes from the one to the other."""
    exploration_steps: float = argument(default=4.0, former=1.0, check=checks.number, low=1, kind=Kind.LIVE)
    """For how many steps a random action is kept, on average. Single ones mostly undo each other."""
    double_q: bool = argument(default=True, alias="double")
    """Let the live network choose the action that the target network values."""
    dueling: bool = argument(default=False, kind=Kind.WEIGHTS)
    """Estimate the state's value and the actions' advantages in separate layers."""
    own_q_network: Code | None = argument(default=None, alias="q_network")
    """Your own whole network, made by `q_network(observation_space, n_actions)`. It returns [B, n_actions] values."""
    q_network_kwargs: Keywords = argument(default=None)
    """Further keywords for `q_network`."""

    def use_arguments(self) -> None:
        if self.own_q_network and (self.dueling or self.layer_norm or self.own_encoder):
            raise InputError("`q_network` is a whole network, so `dueling`, `layer_norm` and `encoder` cannot apply.")
        super().use_arguments()
        self._schedule_exploration()

    def use_former(self, name: str, value: Any) -> None:
        super().use_former(name, value)
        if name == "exploration_final_eps":
            self._schedule_exploration()
            if self.spaces:
                self.policy.head.epsilon = value

    def _schedule_exploration(self) -> None:
        first, last, share = self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction
        self.add_schedule("exploration_rate", Schedule("linear", first, last, end_fraction=max(share, 1e-12)))

    def architecture_options(self) -> dict[str, Any]:
        whole = optional_factory("q_network", self.own_q_network, self.q_network_kwargs)
        return super().architecture_options() | {"actor": whole}

    def update(self, batch: Transitions) -> Stats:
        # The target moves once for each period of steps that has passed, but at most once for each tick.
        period, counters = max(self.target_update_interval, self.pace.steps_per_tick), self.counters
        if due := counters.steps // period - counters.steps_at_target // period:
            self.move_targets(due)
            counters.steps_at_target = counters.steps
        return self.updates[0](batch)

    def loss(self, batch: Transitions) -> tuple[Tensor, Stats]:
        with torch.no_grad():
            next_value = self.next_value(batch)
        return self.td_loss(self.value_of(self.networks(batch.observation), batch.action)[None], next_value, batch)

    def next_value(self, batch: Transitions) -> Tensor:
        """The target network's [B] values of the best legal actions (van Hasselt et al. 2016, equations 3 and 4)."""
        values = full_precision(self.networks.target(batch.next_observation))
        judged = self.networks(batch.next_observation) if self.double_q else values
        return self.value_of(values, self.policy.head.sample(judged, batch.next_mask, None))

    def value_of(self, outputs: Tensor, action: Tensor) -> Tensor:
        """The [B] values of each row's action."""
        return outputs.gather(1, action[:, None])[:, 0]

    def value_at(self, observation: Tree, sample: Tensor) -> Tensor:
        values = self.value_of(self.networks(self.networks.normalize(observation)), sample)
        return self.in_rewards(values.reshape(len(values), -1).mean(1))  # there may be quantiles

    def exploration_noise(self, last: NDArray[Any]) -> NDArray[Any]:
        """Rows that explore and rows that do not are kept equally long, so the share of random actions stays."""
        fresh = self.rng.random(last.shape, last.dtype) - self.scheduled_now("exploration_rate")
        if self.exploration_steps == 1:
            last[:] = fresh
        else:  # A row is 0 where an episode begins.
            renewed = (self.rng.random(len(last)) * self.exploration_steps < 1) | (last[:, 0] == 0)
            np.copyto(last, fresh, where=renewed[:, None])
        return last

    def build(self, observation_space: Space, action_space: Space) -> None:
        head = EpsilonGreedy(action_space, type(self).__name__, self.schedules["exploration_rate"](0.0))
        self.networks = QNetworks(observation_space, action_space, head, self.architecture, self.dueling)

    def objectives(self) -> Sequence[Objective]:
        return [Objective(self.loss, {"grad_norm": self.policy})]

    def targets(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        return [(self.networks.target, self.policy.network())]
