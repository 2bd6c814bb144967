"""Copying the weights of a Stable-Baselines3 policy into our networks, layer by layer."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.networks.critics import StackedLinear
from lit_rl.networks.encoders import CNN, SCALE_ROWS
from lit_rl.networks.heads import Gaussian
from lit_rl.networks.renorm import BatchRenorm
from lit_rl.networks.sde import StateDependent
from lit_rl_datamodules import InputError

type Layer = dict[str, Tensor]

_RENORM = {"weight": "scale", "bias": "bias", "running_mean": "ra_mean", "running_var": "ra_var"}


class Saved:
    """Their state dict. Each weight is taken once, so that any that is left over can be refused."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.left = dict(weights)

    def take(self, prefix: str) -> list[Layer]:
        """The layers under a module's name, in their order."""
        layers: dict[str, Layer] = {}
        for key in [key for key in self.left if key.startswith(f"{prefix}.")]:
            name, _, part = key.rpartition(".")
            layers.setdefault(name, {})[part] = self.left.pop(key)
        return [*layers.values()]

    def widths(self, prefix: str) -> list[int]:
        """The outputs of each linear layer under a module's name."""
        return [len(each) for key, each in self.left.items() if key.startswith(f"{prefix}.") and each.ndim == 2]


def net_arch(algorithm: str, saved: Saved) -> Any:
    """The hidden widths, which the file states only where they are not the default."""
    if algorithm in ("PPO", "A2C"):
        return {"pi": saved.widths("mlp_extractor.policy_net"), "vf": saved.widths("mlp_extractor.value_net")}
    if algorithm in ("DQN", "QRDQN"):
        return (saved.widths("q_net.q_net") or saved.widths("quantile_net.quantile_net"))[:-1]
    actor = saved.widths("actor.mu")[:-1] if algorithm in ("TD3", "DDPG") else saved.widths("actor.latent_pi")
    return {"pi": actor, "qf": saved.widths("critic.qf0")[:-1]}


@torch.no_grad()
def copy_into(model: Any, algorithm: str, saved: Saved) -> None:
    """Give a built model their weights."""
    if algorithm in ("PPO", "A2C"):
        _actor_critic(model.networks, saved)
    elif algorithm in ("DQN", "QRDQN"):
        name = "q_net" if algorithm == "DQN" else "quantile_net"
        for network, prefix in ((model.policy.network(), name), (model.networks.target, f"{name}_target")):
            _fill(network, [*saved.take(f"{prefix}.features_extractor"), *saved.take(prefix)])
    else:
        _actor_and_critics(model, saved)
    if saved.left:
        raise _unfit(f"it has the weight {min(saved.left)} too")
    for cnn in (part for part in model.modules() if isinstance(part, CNN)):  # their images always have the scale 1/255
        cnn.brightest.fill_(cnn.bound)
        cnn.count.fill_(SCALE_ROWS)


def _actor_critic(networks: Any, saved: Saved) -> None:
    policy, head = networks.policy, networks.policy.head
    saved.take("features_extractor")  # it is the actor's, under another name
    _fill(policy.encoder, saved.take("pi_features_extractor"))
    encoder, actor = (
        saved.take("vf_features_extractor"),
        [*saved.take("mlp_extractor.policy_net"), *saved.take("action_net")],
    )
    critic = [*saved.take("mlp_extractor.value_net"), *saved.take("value_net")]
    _fill(networks.critic, critic if networks.shares_encoder else [*encoder, *critic])
    _fill(policy.actor, actor)
    if isinstance(head, Gaussian):
        _copy(head.log_std, _take_log_std(saved, "log_std", head))
    if head.clips:  # their means are in the actions' own units, and ours run from -1 to 1
        last, radius = [*_layers(policy.actor)][-1], torch.where(head.codec.radius > 0, head.codec.radius, 1.0)
        last.weight.div_(radius.unsqueeze(1))
        last.bias.sub_(head.codec.centre).div_(radius)
        head.log_std.sub_(radius.log().view(-1, *[1] * (head.log_std.ndim - 1)))


def _actor_and_critics(model: Any, saved: Saved) -> None:
    networks, head = model.networks, model.policy.head
    if isinstance(head, StateDependent):
        _copy(head.log_std, _take_log_std(saved, "actor.log_std", head))
    layers = [layer for part in ("features_extractor", "latent_pi", "mu") for layer in saved.take(f"actor.{part}")]
    for deviations in saved.take("actor.log_std"):
        layers[-1] = {part: torch.cat([values, deviations[part]]) for part, values in layers[-1].items()}
    _fill(model.policy.network(), layers)
    for target, _ in model.targets():
        if target is not getattr(networks, "target_critics", None):
            _fill(target, saved.take("actor_target"))
    for name, prefix in (("critics", "critic"), ("target_critics", "critic_target")):
        if (critics := getattr(networks, name, None)) is not None:
            encoder = saved.take(f"{prefix}.features_extractor")
            for index, member in enumerate(critics.members):
                _fill(member, encoder)
                _fill(critics.layers, saved.take(f"{prefix}.qf{index}"), index)


def _take_log_std(saved: Saved, key: str, head: nn.Module) -> Tensor:
    if key not in saved.left:
        raise _unfit("its actions are not those of a Box")
    return saved.left.pop(key).T if isinstance(head, StateDependent) else saved.left.pop(key)


def _layers(network: nn.Module) -> Iterator[Any]:
    return (each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d | StackedLinear | BatchRenorm))


def _fill(network: nn.Module, layers: list[Layer], member: int | None = None) -> None:
    """With `member`, the network has several critics' layers stacked, and these are one's."""
    if len(own := [*_layers(network)]) != len(layers):
        raise _unfit(f"it has {len(layers)} layers where ours has {len(own)}")
    for ours, theirs in zip(own, layers, strict=True):
        names = _RENORM if isinstance(ours, BatchRenorm) else {"weight": "weight", "bias": "bias"}
        if not set(names.values()) <= theirs.keys():
            raise _unfit("it has other kinds of layers")
        for name, key in names.items():
            target = getattr(ours, name) if member is None else getattr(ours, name)[member]
            values = theirs[key].T if isinstance(ours, StackedLinear) and key == "weight" else theirs[key]
            _copy(target[0] if target.ndim > values.ndim else target, values)
        if isinstance(ours, BatchRenorm):
            ours.steps.copy_(theirs["steps"])


def _copy(target: Tensor, values: Tensor) -> None:
    if target.shape != values.shape:
        raise _unfit(f"it has a weight of shape {tuple(values.shape)} where ours has {tuple(target.shape)}")
    target.copy_(values)


def _unfit(cause: str) -> InputError:
    return InputError(f"The saved policy does not fit the built-in networks for this `env` and its wrappers: {cause}.")
