"""Quantile Regression DQN (Dabney et al. 2018, arXiv:1710.10044)."""

import torch
from torch import Tensor

from lit_rl.algorithms.dqn import DQN
from lit_rl.core.arguments import Kind, Size, argument, takes_arguments
from lit_rl.core.shared_arguments import Code, ValueLoss
from lit_rl.engine import Stats
from lit_rl.networks.layers import built_in
from lit_rl.networks.off_policy_heads import QuantileGreedy
from lit_rl.networks.q_networks import QNetworks
from lit_rl.off_policy.quantiles import MAX_QUANTILES, quantile_loss
from lit_rl_datamodules import Transitions, checks
from lit_rl_datamodules.spaces import Space


@built_in
@takes_arguments
class QRDQN(DQN):
    """Quantile Regression DQN, for Discrete actions. It learns the distribution of each action's return."""

    # In raw rewards, most errors lie beyond the threshold of Huber's loss, where small differences are learned slowly.
    normalize_rewards: bool = argument(default=True)
    n_quantiles: Size = argument(default=32, check=checks.count, high=MAX_QUANTILES, kind=Kind.WEIGHTS)
    """The quantiles of each action's return."""
    own_q_network: Code | None = argument(default=None, alias="q_network")
    """Your own whole network, made by `q_network(observation_space, n_outputs)`. It returns
    [B, n_quantiles * n_actions], with all actions' first quantiles first."""
    value_error: ValueLoss = argument(default="huber", alias="value_loss", init=False)

    def loss(self, batch: Transitions) -> tuple[Tensor, Stats]:
        """Algorithm 1."""
        with torch.no_grad():
            next_value = self.next_value(batch)
        return quantile_loss(self.value_of(self.networks(batch.observation), batch.action)[None], next_value, batch)

    def value_of(self, outputs: Tensor, action: Tensor) -> Tensor:
        """The [B, n_quantiles] of each row's action."""
        quantiles: Tensor = self.policy.head.quantiles(outputs)
        return quantiles.gather(2, action[:, None, None].expand(-1, self.n_quantiles, 1))[..., 0]

    def build(self, observation_space: Space, action_space: Space) -> None:
        epsilon = self.schedules["exploration_rate"](0.0)
        head = QuantileGreedy(action_space, type(self).__name__, epsilon, self.n_quantiles)
        self.networks = QNetworks(observation_space, action_space, head, self.architecture, self.dueling)
