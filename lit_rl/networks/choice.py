"""Which networks a policy-gradient algorithm gets for its spaces."""

from contextlib import suppress
from typing import Any

from torch import nn

from lit_rl.networks.actor_critic import ActorCritic, RecurrentActorCritic
from lit_rl.networks.architecture import Architecture
from lit_rl.networks.base import Networks
from lit_rl.networks.heads import Density
from lit_rl.networks.mlp import MLP
from lit_rl.networks.sets.attention import Rectifier, Sizes
from lit_rl.networks.sets.base import SetNetworks
from lit_rl.networks.sets.pairs import PairPolicy, pair_features
from lit_rl.networks.sets.pointer import Layout
from lit_rl.networks.sets.pointer_policy import PointerPolicy
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space


def choose_networks(
    space: Any, action_space: Space, head: Density, design: Architecture, attention: Any, critic: bool
) -> Networks[Density]:
    """A policy and, with `critic`, a state-value function.

    The policy is one for sets if `attention` asks for it, or if it suits the spaces and no other network is asked
    for. Any other follows `design`, and has this `head`.
    """
    own_parts = design.encoder or design.actor or design.critic or design.critic_keys or design.cell
    is_open = not own_parts and design.net_arch is None
    if attention is not None and not is_open:
        raise InputError(
            "`attention` is a whole network. Leave out `net_arch`, `critic_keys`, `recurrent` and your own parts."
        )
    if attention is not None or (is_open and _suits_pointer(space, action_space, critic)):
        pointer = PointerPolicy(space, action_space, sizes := Sizes.of(attention))
        return SetNetworks(pointer, MLP(sizes.width + 1, [sizes.width], nn.ReLU, 1) if critic else None)
    if not own_parts and pair_features(space, action_space):
        pairs = PairPolicy(space, action_space, design.hidden("pi", space))
        return SetNetworks(pairs, MLP(pairs.n_features, design.hidden("vf", space), Rectifier, 1) if critic else None)
    with_critic = RecurrentActorCritic if design.cell else ActorCritic
    return (with_critic if critic else Networks)(space, action_space, head, design)


def _suits_pointer(space: Space, action_space: Space, critic: bool) -> bool:
    with suppress(InputError):
        # With a critic, as in PPO, `nodes` and a mask alone are common in observations that are meant for an MLP.
        return Layout.of(space, action_space).node_state > 0 or not critic
    return False
