"""Truncated Quantile Critics (Kuznetsov et al. 2020, arXiv:2005.04269)."""

from functools import partial

import torch
from torch import Tensor

from lit_rl.algorithms.sac import SAC
from lit_rl.core.arguments import Kind, Size, argument, takes_arguments
from lit_rl.core.shared_arguments import ValueLoss
from lit_rl.engine import Stats
from lit_rl.networks.layers import built_in
from lit_rl.off_policy.quantiles import MAX_QUANTILES, quantile_loss
from lit_rl_datamodules import Transitions, checks
from lit_rl_datamodules.spaces import Space


@built_in
@takes_arguments
class TQC(SAC):
    """Truncated Quantile Critics, for a Box of actions with finite bounds.

    It is SAC with critics that predict quantiles of the return. Dropping the highest keeps values from being too high.
    """

    n_critics: Size = argument(default=2)
    """Critics, whose quantiles are pooled. They share no layer."""
    n_quantiles: Size = argument(default=25, check=checks.count, high=MAX_QUANTILES, kind=Kind.WEIGHTS)
    """The outputs of each critic."""
    top_quantiles_to_drop_per_net: Size = argument(default=2, check=checks.count, low=0)
    """How many of the pooled quantiles a target leaves out, for each critic."""
    value_error: ValueLoss = argument(default="huber", alias="value_loss", init=False)

    def use_arguments(self) -> None:
        super().use_arguments()
        checks.count("top_quantiles_to_drop_per_net", self.top_quantiles_to_drop_per_net, 0, self.n_quantiles - 1)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Stats]:
        with torch.no_grad():
            next_value = self.next_value(batch, noise)
        return quantile_loss(self.networks.critics(batch.observation, batch.action), next_value, batch)

    def next_value(self, batch: Transitions, noise: Tensor) -> Tensor:
        """The [B, kept] lowest of all target critics' quantiles, with the entropy bonus."""
        judge = partial(self.networks.target_critics, batch.next_observation)
        quantiles, log_prob = self.policy.head.expected(self.networks(batch.next_observation), None, noise, judge)
        kept = self.n_critics * (self.n_quantiles - self.top_quantiles_to_drop_per_net)
        lowest = quantiles.transpose(0, 1).flatten(1).topk(kept, largest=False, sorted=False).values
        value: Tensor = lowest - self.temperature * log_prob[:, None]
        return value

    def combine(self, values: Tensor) -> Tensor:
        """The actor climbs the mean of all [n_critics, B, n_quantiles], since the targets were truncated already."""
        return values.mean((0, 2))

    def build(self, observation_space: Space, action_space: Space) -> None:
        head = self.box_head(action_space)
        self.make_networks(observation_space, action_space, head, value_shape=(self.n_quantiles,))
