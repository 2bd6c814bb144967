"""Which observations get a network for sets."""

from collections.abc import Mapping
from typing import Any

from lit_rl.networks.architecture import Architecture
from lit_rl.networks.base import Networks
from lit_rl.networks.heads import Density
from lit_rl.networks.sets.attention import Sizes
from lit_rl.networks.sets.pairs import PairNetworks, pair_features
from lit_rl.networks.sets.pointer import Layout
from lit_rl.networks.sets.pointer_policy import PointerNetworks
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space


def set_networks(
    space: Space, action_space: Space, attention: Mapping[str, Any] | None, design: Architecture, critic: bool
) -> Networks[Density] | None:
    """The pointer or the pair policy, if it is asked for, or if it suits the spaces and no other network is."""
    own_parts = design.encoder or design.actor or design.critic or design.critic_keys
    if attention is not None:
        if own_parts or design.net_arch is not None:
            raise InputError("`attention` is a whole network. Leave out `net_arch`, `critic_keys` and your own parts.")
        return PointerNetworks(space, action_space, Sizes.of(attention), critic)
    if own_parts:
        return None
    if pair_features(space, action_space):
        return PairNetworks(space, action_space, design, critic)
    try:
        layout = Layout.of(space, action_space)
    except InputError:
        return None
    # For PPO, `nodes` and a mask alone are common in observations that are meant for an MLP.
    suits = design.net_arch is None and (layout.node_state or not critic)
    return PointerNetworks(space, action_space, Sizes(), critic) if suits else None
