"""Implicit Q-learning (Kostrikov et al. 2022, arXiv:2110.06169)."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lit_rl.core.arguments import Kind, Size, argument, takes_arguments
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine import Stats
from lit_rl.networks.heads import SquashedGaussian, full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.off_policy_heads import wrong_space
from lit_rl.networks.q_networks import ActorAndCritics
from lit_rl.networks.targets import Targets
from lit_rl.offline.base import Offline, Updates
from lit_rl_datamodules import checks
from lit_rl_datamodules.offline.steps import Rows, Steps
from lit_rl_datamodules.spaces import Space, tree_map

MAX_WEIGHT = 100.0


@built_in
@takes_arguments
class IQL(Offline):
    """Clones the recorded actions that did better than usual, for a Box of actions with finite bounds.

    Its values are learned from recorded actions alone, so it never trusts a guess about others.
    """

    whole_networks: ClassVar[dict[str, str]] = {"pi": "actor", "qf": "critic", "vf": "critic"}
    transient = (*Offline.transient, "_targets")
    networks: ActorAndCritics[Any]

    total_updates: Size = argument(default=100_000)
    learning_rate: ScheduleLike = argument(default={"kind": "cosine", "start": 6e-4})
    gamma: float = argument(default=0.99, check=checks.number, high=1)
    """The discount."""
    tau: float = argument(default=0.005, check=checks.number, high=1, kind=Kind.LIVE)
    """How far the target critics move towards the live ones after each update."""
    expectile: float = argument(default=0.7, check=checks.number, low=0.5, high=1)
    """Which of the recorded actions' values a state gets: 0.5 is their mean, and nearer 1 is nearer their best."""
    beta: float = argument(default=3.0, check=checks.number)
    """How strongly better actions are preferred. 0 is behaviour cloning."""
    normalize_rewards: bool = argument(default=True)
    """Scale rewards so that the best and the worst episode differ by 1 for each step of the longest."""

    def loss(self, *inputs: Any) -> tuple[Tensor, Stats]:
        """Equations 5, 6 and 7. Each has a gradient in its own network alone, so one optimiser serves all three."""
        networks, (seen, action, reward, discount, following) = self.networks, inputs
        seen, following = networks.normalize(seen), networks.normalize(following)
        with torch.no_grad():
            q_value, next_value = networks.target_critics(seen, action).amin(0), self.value(following)
        advantage = q_value - self.value(seen)
        value_loss = (torch.where(advantage < 0, 1 - self.expectile, self.expectile) * advantage.square()).mean()
        critic_loss = (networks.critics(seen, action) - (reward + discount * next_value)).square().mean(1).sum()
        weight = (self.beta * advantage.detach()).exp().clamp(max=MAX_WEIGHT)
        actor_loss = (weight * self.surprise(networks(seen), None, action)).mean()
        stats = {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}
        return value_loss + critic_loss + actor_loss, stats | {"q_value": q_value.mean()}

    def value(self, seen: Any) -> Tensor:
        return full_precision(self.value_network(seen))[:, 0]

    def update(self, rows: Rows) -> Stats:
        stats = super().update(rows)
        self._targets.move(self.tau)
        return stats

    def learn(self, cycle: Updates) -> None:
        self._targets = Targets([(self.networks.target_critics, self.networks.critics)])
        super().learn(cycle)

    def minibatch(self, rows: Rows) -> tuple[Any, ...]:
        steps, like = self.steps, self.policy.anchor
        numbers = (
            torch.from_numpy(steps.rewards[rows] * self._reward_scale),
            torch.from_numpy(self.gamma * ~steps.terminations[rows]),
        )
        action, following = self.target_for(steps.actions(rows, like)), steps.next_observations(rows, like)
        return steps.observations(rows, like), action, *tree_map(lambda part: part.to(like), numbers), following

    def usable(self, steps: Steps) -> Any:
        return ~steps.lacks_next

    def learn_from(self, steps: Steps) -> DataLoader[Updates]:
        spread, longest = float(np.ptp(steps.returns())), int(np.diff(steps.ends, prepend=0).max())
        self._reward_scale = longest / spread if self.normalize_rewards and spread else 1.0
        return super().learn_from(steps)

    def build(self, observation_space: Space, action_space: Space) -> None:
        if not isinstance(head := self.head_for(action_space), SquashedGaussian):
            raise wrong_space("IQL", "a Box of actions with finite bounds", action_space, "BC")
        design = self.architecture
        self.networks = ActorAndCritics(observation_space, action_space, head, design, n_critics=2)
        encoder, n_features = design.make_encoder(observation_space)
        self.value_network = nn.Sequential(encoder, design.make_layers("vf", observation_space, n_features, 1))
