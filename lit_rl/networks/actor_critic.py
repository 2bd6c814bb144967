"""A policy together with a state-value function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.encoders import default_encoder, example, is_image
from lit_rl.networks.heads import Head, full_precision
from lit_rl.networks.layers import MLP, Activation
from lit_rl.networks.normalizers import ObservationNormalizer
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.spaces import Space, Tree

NetArch: TypeAlias = list[int] | dict[str, list[int]]
NetworkFactory: TypeAlias = Callable[..., nn.Module]

MAX_WIDTH = 65_536


@dataclass
class Architecture:
    """How to build an `ActorCritic`. The fields are documented as arguments of `PPO`."""

    net_arch: NetArch | None
    activation: Activation
    share_encoder: bool
    ortho_init: bool
    normalize_observations: bool
    critic_keys: Sequence[str]
    encoder: NetworkFactory | None
    actor: NetworkFactory | None
    critic: NetworkFactory | None

    def __post_init__(self) -> None:
        # The encoder can be shared only by two built-in networks that read the same observation.
        self.share_encoder = self.share_encoder and not (self.critic_keys or self.actor or self.critic)
        if self.hidden("shared", None) and not self.share_encoder:
            raise InputError(
                "`net_arch` has shared layers, which need `share_encoder` and no `critic_keys`, `actor` or `critic`."
            )
        for part in ("pi", "vf"):
            self.hidden(part, None)
        if self.encoder and self.actor and self.critic:
            raise InputError("`encoder` would go unused, because `actor` and `critic` are whole networks.")

    def hidden(self, part: str, space: Space | None) -> list[int]:
        """The widths of the hidden layers `shared`, `pi` or `vf`."""
        given = self.net_arch
        if given is None:
            given = [] if space is not None and is_image(space) else [64, 64]
        layers = given if isinstance(given, Mapping) else {"pi": given, "vf": given}
        for key, widths in layers.items():
            checks.choice("a key of net_arch", key, "shared", "pi", "vf")
            if not isinstance(widths, list | tuple):
                raise InputError(f"`net_arch` must list layer widths, not {widths!r}.")
        return [checks.count("net_arch", width, high=MAX_WIDTH) for width in layers.get(part, [])]

    def make_encoder(self, space: Space) -> tuple[nn.Module, int]:
        """An encoder and the number of its features."""
        encoder = self.encoder(space) if self.encoder else default_encoder(space, self.ortho_init)
        shape = self._output_shape("encoder", encoder, space)
        if len(shape) != 1:
            raise InputError(f"`encoder` must return [batch, features], not [batch, *{shape}].")
        if hidden := self.hidden("shared", space):
            layers = MLP(shape[0], hidden, self.activation, None, 1.0 if self.ortho_init else None)
            return nn.Sequential(encoder, layers), hidden[-1]
        return encoder, shape[0]

    def make_layers(self, part: str, space: Space, n_features: int, n_outputs: int, gain: float) -> MLP:
        gain_if_orthogonal = gain if self.ortho_init else None
        return MLP(n_features, self.hidden(part, space), self.activation, n_outputs, gain_if_orthogonal)

    def checked(self, name: str, network: nn.Module, space: Space, *shapes: tuple[int, ...]) -> nn.Module:
        """A user's whole network, if one row of its output has one of these shapes."""
        if (shape := self._output_shape(name, network, space)) not in shapes:
            raise InputError(f"`{name}` must return shape {shapes[0]} for each observation, not {shape}.")
        return network

    def _output_shape(self, name: str, network: Any, space: Space) -> tuple[int, ...]:
        if not isinstance(network, nn.Module):
            raise InputError(f"`{name}` must make a torch.nn.Module, not {type(network).__name__}.")
        with torch.no_grad():
            output = network.eval()(
                ObservationNormalizer(space, self.normalize_observations)(example(space, 2, torch.get_default_dtype()))
            )
        if not isinstance(output, Tensor):
            raise InputError(f"`{name}` must return a tensor, not {type(output).__name__}.")
        return tuple(output.shape[1:])


class ActorCritic(nn.Module):
    """Maps normalised observations to the head's [B, n_inputs] and to [B] values."""

    def __init__(self, space: Space, action_space: Space, head: Head, design: Architecture) -> None:
        super().__init__()
        self.critic_keys = list(design.critic_keys)
        own_space, secret_space = _split(space, self.critic_keys)
        encoder: nn.Module
        if design.actor:
            encoder, n_features = nn.Identity(), 0
            actor = design.checked("actor", design.actor(own_space, head.n_inputs), own_space, (head.n_inputs,))
        else:
            encoder, n_features = design.make_encoder(own_space)
            actor = design.make_layers("pi", own_space, n_features, head.n_inputs, gain=0.01)
        normalizer = ObservationNormalizer(own_space, design.normalize_observations)
        self.policy = Policy(own_space, action_space, normalizer, encoder, actor, head)
        self.critic_normalizer = ObservationNormalizer(secret_space, design.normalize_observations)
        self.shares_encoder = design.share_encoder
        self.critic: nn.Module
        if design.critic:
            self.critic = design.checked("critic", design.critic(space), space, (), (1,))
        elif design.share_encoder:
            self.critic = design.make_layers("vf", space, n_features, 1, gain=1.0)
        else:
            encoder, n_features = design.make_encoder(space)
            self.critic = nn.Sequential(encoder, design.make_layers("vf", space, n_features, 1, gain=1.0))

    def normalize(self, observation: Tree) -> Tree:
        normalized = self.policy.normalizer(observation)
        return normalized | self.critic_normalizer(observation) if self.critic_keys else normalized

    def update_normalizers(self, observation: Tree) -> None:
        self.policy.normalizer.update(observation)
        self.critic_normalizer.update(observation)

    def forward(self, observation: Tree) -> tuple[Tensor, Tensor]:
        visible = observation
        if self.critic_keys:
            visible = {key: part for key, part in observation.items() if key not in self.critic_keys}
        features = self.policy.encoder(visible)
        value = self.critic(features if self.shares_encoder else observation)
        return self.policy.actor(features), full_precision(value.reshape(-1))


def _split(space: Space, critic_keys: Sequence[str]) -> tuple[Space, spaces.Dict]:
    """What the actor sees, and what only the critic does."""
    if not critic_keys:
        return space, spaces.Dict()
    if not isinstance(space, spaces.Dict) or not set(critic_keys) < set(space.keys()):
        raise InputError(f"`critic_keys` must be some, but not all, keys of a Dict: {critic_keys} of {space}.")
    own = spaces.Dict([(key, part) for key, part in space.items() if key not in critic_keys])
    return own, spaces.Dict([(key, space[key]) for key in critic_keys])
