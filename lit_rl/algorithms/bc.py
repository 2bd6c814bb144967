"""Behaviour cloning (Pomerleau 1989)."""

from typing import Any

from torch import Tensor

from lit_rl.core.arguments import argument, takes_arguments
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine import Stats
from lit_rl.networks.base import Networks
from lit_rl.networks.layers import built_in
from lit_rl.offline.base import Offline
from lit_rl_datamodules.offline.steps import Rows
from lit_rl_datamodules.spaces import Space, Tree


@built_in
@takes_arguments
class BC(Offline):
    """Learns to take the recorded actions, in any action space."""

    learning_rate: ScheduleLike = argument(default={"kind": "cosine", "start": 1e-3})

    def loss(self, *inputs: Any) -> tuple[Tensor, Stats]:
        observation, mask, target = inputs
        loss = self.surprise(self.networks(self.networks.normalize(observation)), mask, target).mean()
        return loss, {"loss": loss}

    def minibatch(self, rows: Rows) -> tuple[Tree, Tensor | None, Tensor]:
        steps, like = self.steps, self.policy.anchor
        return steps.observations(rows, like), steps.masks(rows, like), self.target_for(steps.actions(rows, like))

    def build(self, observation_space: Space, action_space: Space) -> None:
        self.networks = Networks(observation_space, action_space, self.head_for(action_space), self.architecture)
