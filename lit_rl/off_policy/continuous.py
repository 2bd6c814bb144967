"""What TD3, SAC and their relatives share: an actor, and critics that learn before it does."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lit_rl.core.arguments import Kind, Size, argument, takes_arguments
from lit_rl.core.shared_arguments import Code, CriticArguments
from lit_rl.engine import Stats
from lit_rl.networks.architecture import NetArch
from lit_rl.networks.heads import Head
from lit_rl.networks.q_networks import ActorAndCritics
from lit_rl.off_policy.base import Objective, OffPolicy
from lit_rl_datamodules import Transitions, checks
from lit_rl_datamodules.spaces import Space, Tree


@takes_arguments
class Continuous[B: Head](OffPolicy[ActorAndCritics[B]], CriticArguments):
    """An off-policy actor-critic. Its `updates` are the critics', then the actor's."""

    whole_networks: ClassVar[dict[str, str]] = {"pi": "actor", "qf": "critic"}

    target_update_interval: Size = argument(default=1, check=checks.count, kind=Kind.LIVE)
    """Updates of the actor between moves of the target networks."""
    n_critics: Size = argument(default=2, check=checks.count, high=100, kind=Kind.WEIGHTS)
    """Critics, of which the lowest value counts. They share no layer."""
    net_arch: NetArch | None = argument(default=None)
    """Hidden widths for both actor and critics, or a dict of them under `pi` and `qf`. By default [256, 256]."""
    own_critic: Code | None = argument(default=None, alias="critic")
    """Your own whole critic, made by `critic(observation_space, n_actions)`. It maps observations and [B, n_actions]
    actions from -1 to 1 to [B] values."""

    def architecture_options(self) -> dict[str, Any]:
        return super().architecture_options() | {"default": (256, 256), "default_for_images": (256, 256)}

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

    def value_at(self, observation: Tree, sample: Tensor) -> Tensor:
        values = self.networks.critics(self.networks.normalize(observation), sample)
        return self.in_rewards(values.reshape(*values.shape[:2], -1).mean(2).amin(0))  # there may be quantiles

    def make_networks(self, observation_space: Space, action_space: Space, head: B, **options: Any) -> None:
        """For `build`. The `options` are further keywords of `ActorAndCritics`."""
        design = self.architecture
        self.networks = ActorAndCritics(observation_space, action_space, head, design, self.n_critics, **options)

    def objectives(self) -> Sequence[Objective]:
        return [
            Objective(self.critic_loss, {"critic_grad_norm": self.networks.critics}, self.critic_schedule),
            Objective(self.actor_loss, {"grad_norm": self.policy}),
        ]

    def targets(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        return [(self.networks.target_critics, self.networks.critics)]
