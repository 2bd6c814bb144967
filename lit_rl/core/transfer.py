"""Starting one algorithm from the policy that another has cloned."""

from collections.abc import Mapping
from typing import Any

import torch

from lit_rl.core.arguments import keywords
from lit_rl.networks.heads import SquashedGaussian
from lit_rl.networks.off_policy_heads import EpsilonGreedy
from lit_rl_datamodules import InputError
from lit_rl_datamodules.source import Spaces

_SHAPING = ("net_arch", "residual", "activation_fn", "normalize_observations")
_CODE = ("encoder", "encoder_kwargs", "actor", "actor_kwargs")


def start_from(source: Any, cls: Any, given: Mapping[str, Any]) -> Any:
    """A new `cls` whose policy acts as that of the model `source` does. Its critics begin from nothing."""
    policy, accepted = source.policy, keywords(cls)
    own = {name: source.arguments[name] for name in (*_SHAPING, *_CODE) if name in source.argument_record.given}
    own = {name: value for name, value in own.items() if value != source.declared[name].default or name in _CODE}
    own |= {"normalize_observations": source.normalize_observations}
    if not source.architecture.actor:
        own |= {"net_arch": source.architecture.hidden("pi", source.spaces[0]), "activation_fn": source.activation_fn}
    if isinstance(policy.head, SquashedGaussian) and "squash_output" in accepted:
        own |= {"squash_output": True, "log_std_init": policy.head.log_std_init}
    model = cls(**{name: value for name, value in own.items() if name in accepted} | dict(given))
    model.use_spaces(Spaces(source.spaces[0], source.spaces[1], "the checkpoint"))
    weights, wanted = policy.state_dict(), model.policy.state_dict()
    spread = weights.pop("head.log_std", None)
    squashes = getattr(model, "squash_output", None)
    if weights.keys() != wanted.keys() - {"head.log_std"} or isinstance(model.policy.head, EpsilonGreedy):
        raise _unfit(source, cls)
    if squashes is not None and squashes != isinstance(policy.head, SquashedGaussian):
        raise _unfit(source, cls)
    if spread is not None and model.policy.head.n_inputs == 2 * len(spread):
        # SAC's actor also gives the deviations, after the means.
        weight, bias = [key for key in weights if key.startswith("actor.")][-2:]
        weights[weight] = torch.cat([weights[weight], torch.zeros_like(weights[weight])])
        weights[bias] = torch.cat([weights[bias], spread])
    if any(value.shape != wanted[key].shape for key, value in weights.items()):
        raise _unfit(source, cls)
    model.policy.load_state_dict(wanted | weights)
    for target, live in getattr(model, "targets", list)():
        target.load_state_dict(live.state_dict())
    return model


def _unfit(source: Any, cls: type) -> InputError:
    return InputError(
        f"{type(source).__name__}'s policy does not fit this {cls.__name__}. It can start PPO, A2C, SAC, TQC, "
        "TD3 or DDPG, if you leave out the arguments that shape the actor."
    )
