"""The networks of the off-policy algorithms, and the copies that give their targets."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lit_rl.networks.architecture import Architecture, Networks
from lit_rl.networks.critics import Critics
from lit_rl.networks.heads import full_precision
from lit_rl.networks.replay_heads import Bounded, EpsilonGreedy
from lit_rl_datamodules.spaces import Space, Tree


def target_of[M: nn.Module](network: M) -> M:
    return copy.deepcopy(network).requires_grad_(False)


def follower(target: nn.Module, live: nn.Module) -> Callable[[float], None]:
    """A function that moves `target`'s weights the share `tau` of the way to `live`'s, and copies its statistics."""
    weights, wanted = (
        [p.detach() for p in network.parameters() if p.is_floating_point() or p.is_complex()]
        for network in (target, live)
    )
    # By name, because a layer may assign a new tensor to its buffer.
    buffers = [
        (own, other, name)
        for own, other in zip(target.modules(), live.modules(), strict=True)
        for name, _ in other.named_buffers(recurse=False)
    ]

    def follow(tau: float) -> None:
        torch.foreach.lerp_(weights, wanted, tau)
        for own, other, name in buffers:
            getattr(own, name).copy_(getattr(other, name).detach())

    return follow


class ActorAndCritics[B: Bounded](Networks[B]):
    """A policy for a Box, its critics and their targets. Calling it gives the head's [B, n_inputs]."""

    def __init__(self, space: Space, action_space: Space, head: B, design: Architecture, n_critics: int) -> None:
        super().__init__(space, action_space, head, design)
        self.critics = Critics(space, head.n_actions, n_critics, design)
        self.target_critics = target_of(self.critics)

    def forward(self, observation: Tree) -> Tensor:
        return full_precision(self.policy.actor(self.policy.encoder(self.visible(observation))))


class QNetworks(Networks[EpsilonGreedy]):
    """A policy whose outputs are action values. Calling it gives these, as [B, n_actions]."""

    def __init__(
        self, space: Space, action_space: Space, head: EpsilonGreedy, design: Architecture, dueling: bool
    ) -> None:
        self.dueling = dueling
        super().__init__(space, action_space, head, design)
        self.target = target_of(self.policy.network())

    def make_actor(self, space: Space, head: EpsilonGreedy, design: Architecture) -> tuple[nn.Module, nn.Module]:
        if design.actor:
            whole = design.make(design.actor, space, head.n_inputs)
            return nn.Identity(), design.checked("q_network", whole, space, [(head.n_inputs,)])
        encoder, n_features = design.make_encoder(space)
        layers = design.make_layers("qf", space, n_features, head.n_inputs)
        return encoder, Dueling(design.make_layers("qf", space, n_features, 1), layers) if self.dueling else layers

    def forward(self, observation: Tree) -> Tensor:
        return full_precision(self.policy.actor(self.policy.encoder(observation)))


class Dueling(nn.Module):
    """A state's value plus each action's advantage (Wang et al. 2016, arXiv:1511.06581, equation 9)."""

    def __init__(self, value: nn.Module, advantage: nn.Module) -> None:
        super().__init__()
        self.value, self.advantage = value, advantage

    def forward(self, features: Tensor) -> Tensor:
        value, advantage = full_precision(self.value(features)), full_precision(self.advantage(features))
        return value + (advantage - advantage.mean(1, keepdim=True))
