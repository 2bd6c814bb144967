"""A policy together with a state-value function."""

import torch
from torch import Tensor, nn

from lit_rl.networks.architecture import Architecture
from lit_rl.networks.base import Networks
from lit_rl.networks.heads import Density, full_precision
from lit_rl.networks.layers import built_in
from lit_rl_datamodules.collection.state import History
from lit_rl_datamodules.spaces import Space, Tree


@built_in
class ActorCritic(Networks[Density]):
    """Maps normalised observations to the head's [B, n_inputs] and to [B] values."""

    def __init__(self, space: Space, action_space: Space, head: Density, design: Architecture) -> None:
        super().__init__(space, action_space, head, design)
        self.shares_encoder = design.share_encoder
        self.critic: nn.Module
        if design.critic:
            self.critic = design.checked("critic", design.make(design.critic, space), space, [(), (1,)])
        elif design.share_encoder:
            self.critic = design.make_layers("vf", space, self.n_features, 1)
        else:
            self.critic = self.separate_critic(space, design)

    def separate_critic(self, space: Space, design: Architecture) -> nn.Module:
        encoder, n_features = design.make_encoder(space)
        return nn.Sequential(encoder, design.make_layers("vf", space, n_features, 1))

    def forward(self, observation: Tree) -> tuple[Tensor, Tensor]:
        features = self.policy.encoder(self.visible(observation))
        value = self.critic(features if self.shares_encoder else observation)
        return self.policy.actor(features), full_precision(value.reshape(-1))


@built_in
class RecurrentActorCritic(ActorCritic):
    """Has one memory, since only the actor's follows the episodes. A critic with its own encoder reads it untouched."""

    def separate_critic(self, space: Space, design: Architecture) -> nn.Module:
        self.critic_encoder, n_features = design.make_plain_encoder(space)
        return design.make_layers("vf", space, self.n_features + n_features, 1)

    def forward(self, observation: History) -> tuple[Tensor, Tensor]:
        features = read = self.policy.encoder(self.visible(observation))
        if not self.shares_encoder:
            read = torch.cat([features.detach(), self.critic_encoder(observation.observation)], 1)
        return self.policy.actor(features), full_precision(self.critic(read).reshape(-1))
