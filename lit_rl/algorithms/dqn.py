"""Deep Q-Networks (Mnih et al. 2015, Nature 518)."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lit_rl.core.arguments import Code, factory, inherits_docs, optional_factory, taken_by
from lit_rl.core.schedules import Schedule, ScheduleLike
from lit_rl.engine import Stats
from lit_rl.engine.compile.compiler import CompileChoice
from lit_rl.networks import unused
from lit_rl.networks.architecture import Architecture, NetArch
from lit_rl.networks.heads import full_precision
from lit_rl.networks.q_networks import QNetworks
from lit_rl.networks.replay_heads import EpsilonGreedy
from lit_rl.off_policy import Objective, OffPolicy
from lit_rl_datamodules import InputError, Transitions, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.replay.pace import TrainFreq
from lit_rl_datamodules.spaces import Space


@inherits_docs
class DQN(OffPolicy[QNetworks]):
    """Deep Q-learning, for Discrete actions.

    Args:
        target_update_interval: Environment steps, over all ranks, between moves of the target network.
        exploration_initial_eps: The first share of actions that are random.
        exploration_final_eps: The last share.
        exploration_fraction: The part of the run over which the share goes from the one to the other.
        double: Let the live network choose the action that the target network values.
        dueling: Estimate the state's value and the actions' advantages in separate layers.
        normalize_observations: Standardise Box observations, other than images, by running statistics.
        net_arch: Hidden widths. By default [64, 64], and none after an image's CNN.
        activation_fn: The hidden layers' activation: a class, or its name in `torch.nn`.
        layer_norm: Put LayerNorm before these activations.
        encoder: Your own encoder, made by `encoder(observation_space)`. It returns [B, features].
        encoder_kwargs: Further keywords for `encoder`.
        q_network: Your own whole network, made by `q_network(observation_space, n_actions)`. It returns
            [B, n_actions] values.
        q_network_kwargs: Further keywords for `q_network`.
    """

    def __init__(
        self,
        *,
        total_timesteps: Count = 100_000,
        learning_rate: ScheduleLike = 1e-3,
        buffer_size: Count = 1_000_000,
        learning_starts: Count = 1000,
        batch_size: Count = 64,
        gamma: float = 0.99,
        n_steps: Count = 1,
        tau: float = 1.0,
        train_freq: TrainFreq = 4,
        gradient_steps: Count | None = None,
        target_update_interval: Count = 500,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        exploration_fraction: float = 0.1,
        double: bool = True,
        dueling: bool = False,
        prioritized_replay: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: ScheduleLike | None = None,
        value_loss: Literal["mse", "huber"] = "huber",
        max_grad_norm: float | None = 10.0,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        net_arch: NetArch | None = None,
        activation_fn: Code = "ReLU",
        layer_norm: bool = False,
        encoder: Code | None = None,
        encoder_kwargs: dict[str, Any] | None = None,
        q_network: Code | None = None,
        q_network_kwargs: dict[str, Any] | None = None,
        optimizer: Code = "Adam",
        optimizer_kwargs: dict[str, Any] | None = None,
        compile: CompileChoice = "auto",
        num_threads: Count | None = None,
    ) -> None:
        super().__init__(**taken_by(OffPolicy, locals()))
        if q_network and (dueling or layer_norm or encoder):
            raise InputError("`q_network` is a whole network, so `dueling`, `layer_norm` and `encoder` cannot apply.")
        self.target_update_interval = self.setting("target_update_interval", target_update_interval, checks.count)
        self.double_q, self.dueling = double, dueling
        exploration = Schedule(
            "linear",
            start=checks.number("exploration_initial_eps", exploration_initial_eps, high=1),
            end=checks.number("exploration_final_eps", exploration_final_eps, high=1),
            end_fraction=max(checks.number("exploration_fraction", exploration_fraction, high=1), 1e-12),
        )
        self.add_schedule("exploration_rate", exploration)
        self.architecture = Architecture(
            copy.deepcopy(net_arch),
            factory("activation_fn", activation_fn),
            normalize_observations=normalize_observations,
            encoder=optional_factory("encoder", encoder, encoder_kwargs),
            actor=optional_factory("q_network", q_network, q_network_kwargs),
            layer_norm=layer_norm,
            parts=("qf",),
        )
        self.refuse_unused(unused.beside_own_networks(self.architecture, {"qf": "q_network"}))

    def update(self, batch: Transitions) -> Stats:
        # The target's period is in steps, and at least one step of every environment.
        period, done = max(self.target_update_interval, self.steps_per_tick), self.done
        if due := done.steps // period - done.steps_at_target // period:
            self.move_targets(due)
            done.steps_at_target = done.steps
        return self.updates[0](batch)

    def loss(self, batch: Transitions) -> tuple[Tensor, Stats]:
        with torch.no_grad():
            next_value = self.next_value(batch)
        return self.td_loss(self.networks(batch.observation).gather(1, batch.action[:, None]).T, next_value, batch)

    def next_value(self, batch: Transitions) -> Tensor:
        """The target network's [B] values of the best legal actions (van Hasselt et al. 2016, equations 3 and 4)."""
        values = full_precision(self.networks.target(batch.next_observation))
        judged = self.networks(batch.next_observation) if self.double_q else values
        return values.gather(1, self.policy.head.sample(judged, batch.next_mask, None)[:, None])[:, 0]

    def exploration_noise(self, last: NDArray[Any]) -> NDArray[Any]:
        self.rng.random(dtype=last.dtype, out=last)
        last -= self.scheduled_now("exploration_rate")
        return last

    def build(self, observation_space: Space, action_space: Space) -> None:
        head = EpsilonGreedy(action_space, type(self).__name__, self.schedules["exploration_rate"](0.0))
        self.networks = QNetworks(observation_space, action_space, head, self.architecture, self.dueling)
        self.refuse_unused(unused.in_these_spaces(self.architecture, self.policy, observation_space))

    def objectives(self) -> Sequence[Objective]:
        return [Objective(self.loss, {"grad_norm": self.policy})]

    def targets(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        return [(self.networks.target, self.policy.network())]
