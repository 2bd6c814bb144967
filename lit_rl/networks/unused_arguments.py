"""Finds the arguments for networks that would have no effect, so that an algorithm can refuse them.

Each function maps such an argument to the end of the sentence "It has no effect ...".
"""

from collections.abc import Mapping
from typing import Any

from lit_rl.networks.architecture import Architecture
from lit_rl.networks.heads import BoxHead
from lit_rl.networks.policy import Policy
from lit_rl.networks.sets.base import AnySizePolicy
from lit_rl_datamodules.spaces import Space

_FOR_LAYERS = ("net_arch", "activation_fn", "layer_norm", "residual")


def beside_own_networks(design: Architecture, whole: Mapping[str, str]) -> dict[str, str]:
    """Those that a user's own networks replace. `whole` names, for each part of `net_arch`, the argument for one."""
    own = {part: name for part, name in whole.items() if (design.critic if name == "critic" else design.actor)}
    reason = f"beside your own {' and '.join(f'`{name}`' for name in own.values())}"
    if len(own) == len(whole):
        return dict.fromkeys((*_FOR_LAYERS, "encoder"), reason)
    unused = {"layer_norm": reason} if "qf" in own else {}
    for part in own:
        if isinstance(design.net_arch, Mapping) and design.net_arch.get(part):
            unused["net_arch"] = f"under its key `{part}`, {reason}"
    return unused


def in_these_spaces(design: Architecture, policy: Policy[Any], observation_space: Space) -> dict[str, str]:
    """Those that the networks which were built for an environment's spaces do not use."""
    unused = {}
    if not any(isinstance(part, BoxHead) for part in policy.head.modules()):
        unused["log_std_init"] = f"on the actions of {policy.action_space}"
    if isinstance(policy, AnySizePolicy):
        return unused | dict.fromkeys(("activation_fn", "share_encoder", "residual"), "in the network for sets")
    if not any(
        design.hidden(part, space) for part in design.parts for space in (observation_space, policy.observation_space)
    ):
        unused |= dict.fromkeys(_FOR_LAYERS[1:], "without hidden layers, which `net_arch` sets")
    return unused
