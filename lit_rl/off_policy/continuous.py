"""What DDPG, TD3 and SAC share: an actor for a Box, and critics that learn before it does."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.core.arguments import Code, factory, optional_factory
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine import Stats
from lit_rl.networks import unused
from lit_rl.networks.architecture import Architecture, NetArch
from lit_rl.networks.q_networks import ActorAndCritics
from lit_rl.networks.replay_heads import Bounded
from lit_rl.off_policy.base import Objective, OffPolicy
from lit_rl_datamodules import Transitions, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.spaces import Space

MAX_CRITICS = 100


class Continuous[B: Bounded](OffPolicy[ActorAndCritics[B]]):
    """An off-policy actor-critic. Its `updates` are the critics', then the actor's.

    Args:
        target_update_interval: Updates of the actor between moves of the target networks.
        critic_learning_rate: The critics' own rate. A schedule.
        n_critics: Critics, of which the lowest value counts. They share no layer.
        normalize_observations: Standardise Box observations, other than images, by running statistics.
        net_arch: Hidden widths for both actor and critics, or a dict of them under `pi` and `qf`. By default
            [256, 256].
        activation_fn: The hidden layers' activation: a class, or its name in `torch.nn`.
        layer_norm: Put LayerNorm before the critics' activations.
        critic_keys: Keys of a Dict observation that only the critics see.
        encoder: Your own encoder, made for each network by `encoder(observation_space)`. It returns [B, features].
        encoder_kwargs: Further keywords for `encoder`.
        actor: Your own whole actor, made by `actor(observation_space, n_outputs)`. It returns [B, n_outputs]
            values from before the tanh.
        actor_kwargs: Further keywords for `actor`.
        critic: Your own whole critic, made by `critic(observation_space, n_actions)`. It maps observations and
            [B, n_actions] actions from -1 to 1 to [B] values.
        critic_kwargs: Further keywords for `critic`.
    """

    def __init__(
        self,
        *,
        target_update_interval: Count = 1,
        n_critics: Count = 2,
        normalize_observations: bool = False,
        net_arch: NetArch | None = None,
        activation_fn: Code = "ReLU",
        layer_norm: bool = False,
        encoder: Code | None = None,
        encoder_kwargs: dict[str, Any] | None = None,
        critic_learning_rate: ScheduleLike | None = None,
        critic_keys: list[str] | None = None,
        actor: Code | None = None,
        actor_kwargs: dict[str, Any] | None = None,
        critic: Code | None = None,
        critic_kwargs: dict[str, Any] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.target_update_interval = self.setting("target_update_interval", target_update_interval, checks.count)
        self.n_critics = checks.count("n_critics", n_critics, high=MAX_CRITICS)
        if critic_learning_rate is not None:
            self.add_schedule("critic_learning_rate", critic_learning_rate)
        self.architecture = Architecture(
            copy.deepcopy(net_arch),
            factory("activation_fn", activation_fn),
            normalize_observations=normalize_observations,
            critic_keys=critic_keys or (),
            encoder=optional_factory("encoder", encoder, encoder_kwargs),
            actor=optional_factory("actor", actor, actor_kwargs),
            critic=optional_factory("critic", critic, critic_kwargs),
            layer_norm=layer_norm,
            parts=("pi", "qf"),
            default=(256, 256),
            default_for_images=(256, 256),
        )
        self.refuse_unused(unused.beside_own_networks(self.architecture, {"pi": "actor", "qf": "critic"}))

    @abstractmethod
    def next_value(self, batch: Transitions, noise: Tensor) -> Tensor:
        """The [B] values of the next observations, given [B, A] standard Gaussian noise."""

    @abstractmethod
    def actor_loss(self, batch: Transitions, noise: Tensor | None) -> tuple[Tensor, Stats]:
        """What the actor minimises, and what to log."""

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Stats]:
        with torch.no_grad():
            next_value = self.next_value(batch, noise)
        return self.td_loss(self.networks.critics(batch.observation, batch.action), next_value, batch)

    def make_networks(self, observation_space: Space, action_space: Space, head: B) -> None:
        """For `build`."""
        self.networks = ActorAndCritics(observation_space, action_space, head, self.architecture, self.n_critics)
        self.refuse_unused(unused.in_these_spaces(self.architecture, self.policy, observation_space))

    def objectives(self) -> Sequence[Objective]:
        schedule = "critic_learning_rate" if "critic_learning_rate" in self.schedules else "learning_rate"
        return [
            Objective(self.critic_loss, {"critic_grad_norm": self.networks.critics}, schedule),
            Objective(self.actor_loss, {"grad_norm": self.policy}),
        ]

    def targets(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        return [(self.networks.target_critics, self.networks.critics)]
