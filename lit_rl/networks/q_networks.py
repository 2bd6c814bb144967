"""The networks of the off-policy algorithms."""

from torch import Tensor, nn

from lit_rl.networks.architecture import Architecture
from lit_rl.networks.base import Networks
from lit_rl.networks.critics import ChoiceCritics, Critics
from lit_rl.networks.heads import BoxHead, Head, full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.off_policy_heads import EpsilonGreedy
from lit_rl.networks.targets import target_of
from lit_rl_datamodules.spaces import Space


@built_in
class ActorAndCritics[B: Head](Networks[B]):
    """A policy, its `Critics` and optionally their targets. Calling it gives the head's [B, n_inputs]."""

    def __init__(
        self,
        space: Space,
        action_space: Space,
        head: B,
        design: Architecture,
        n_critics: int,
        value_shape: tuple[int, ...] = (),
        with_targets: bool = True,
    ) -> None:
        super().__init__(space, action_space, head, design)
        self.critics = (
            Critics(space, head.n_actions, n_critics, design, value_shape)
            if isinstance(head, BoxHead)
            else ChoiceCritics(space, head.n_inputs, n_critics, design)
        )
        if with_targets:
            self.target_critics = target_of(self.critics)


@built_in
class QNetworks(Networks[EpsilonGreedy]):
    """A policy whose outputs are action values, and its target. Calling it gives the head's [B, n_inputs]."""

    actor_argument = "q_network"

    def __init__(
        self, space: Space, action_space: Space, head: EpsilonGreedy, design: Architecture, dueling: bool
    ) -> None:
        self.dueling, self._n_actions = dueling, head.n_actions
        super().__init__(space, action_space, head, design)
        self.target = target_of(self.policy.network())

    def make_actor(self, space: Space, n_outputs: int, design: Architecture) -> nn.Module:
        layers = design.make_layers("qf", space, self.n_features, n_outputs)
        if not self.dueling:
            return layers
        return Dueling(design.make_layers("qf", space, self.n_features, n_outputs // self._n_actions), layers)


@built_in
class Dueling(nn.Module):
    """A state's value plus each action's advantage (Wang et al. 2016, arXiv:1511.06581, equation 9).

    For `Q` quantiles, these are [B, Q] and [B, Q * n_actions].
    """

    def __init__(self, value: nn.Module, advantage: nn.Module) -> None:
        super().__init__()
        self.value, self.advantage = value, advantage

    def forward(self, features: Tensor) -> Tensor:
        value, advantage = full_precision(self.value(features)), full_precision(self.advantage(features))
        rows, n_values = value.shape
        by_action = advantage.reshape(rows, n_values, advantage.shape[1] // n_values)
        return (value[:, :, None] + (by_action - by_action.mean(2, keepdim=True))).reshape(advantage.shape)
