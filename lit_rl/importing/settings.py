"""From the arguments of Stable-Baselines3 2.9 and sb3-contrib to ours."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn, optim

from lit_rl.core.arguments import keywords
from lit_rl.core.loading import BUNDLED
from lit_rl_datamodules import InputError

_PLAIN = {"normalize_observations": False, "normalize_rewards": False}
_ON_POLICY = _PLAIN | {"bounds_coef": 0.0}
_OFF_POLICY = _PLAIN | {"learning_starts": 100, "buffer_size": 1_000_000, "n_steps": 1}
_Q = _OFF_POLICY | {"batch_size": 32, "target_update_interval": 10_000, "double": False, "exploration_steps": 1}
_DETERMINISTIC = _OFF_POLICY | {"action_noise": None, "net_arch": [400, 300]}
DEFAULTS: dict[str, dict[str, Any]] = {
    "PPO": _ON_POLICY | {"learning_rate": 3e-4, "n_steps": 2048, "batch_size": 64},
    "A2C": _ON_POLICY | {"learning_rate": 7e-4},
    "DQN": _Q | {"learning_rate": 1e-4, "exploration_final_eps": 0.05, "value_loss": "huber"},
    "QRDQN": _Q | {"learning_rate": 5e-5, "exploration_fraction": 0.005, "max_grad_norm": None, "n_quantiles": 200},
    "SAC": _OFF_POLICY | {"learning_rate": 3e-4},
    "TQC": _OFF_POLICY | {"learning_rate": 3e-4},
    "CrossQ": _OFF_POLICY | {"net_arch": {"pi": [256, 256], "qf": [1024, 1024]}},
    "TD3": _DETERMINISTIC,
    "DDPG": _DETERMINISTIC,
}
"""Theirs, where ours differ."""

_RENAMED = {"optimizer_class": "optimizer", "share_features_extractor": "share_encoder"}
_CODE = {"activation_fn": nn, "optimizer_class": optim}
_NO_EFFECT = {
    "optimize_memory_usage": (True, False),  # we store each observation once in any case
    "use_expln": (True, False),  # our deviations are bounded in any case
    "use_sde_at_warmup": (False,),
    "share_features_extractor": (False,),
    "normalize_images": (True,),
    "full_std": (True,),
    "batch_norm": (True,),
    "n_critics": (1,),  # DDPG
}
"""The values of settings that we lack under which nothing is lost."""
_CLIP_MEAN = 2.0


def convert(algorithm: str, given: Mapping[str, Any], action_space: Any = None) -> dict[str, Any]:
    """Our arguments for their keywords, with those of `policy_kwargs` among them. One that we lack is refused.

    With the `action_space`, PPO's first deviation is converted from the actions' own units to ours.
    """
    known, found = keywords(BUNDLED[algorithm]), dict(DEFAULTS[algorithm])
    given = dict(given)
    if algorithm == "A2C":
        is_rms = given.pop("use_rms_prop", True)
        own = {"optimizer": "RMSprop", "optimizer_kwargs": {"alpha": 0.99, "eps": given.pop("rms_prop_eps", 1e-5)}}
        found |= {} if "optimizer_class" in given else own if is_rms else {"optimizer_kwargs": {"betas": [0.9, 0.999]}}
    if algorithm == "QRDQN":
        found["optimizer_kwargs"] = {"eps": 0.01 / given.get("batch_size", 32)}
    for key, value in given.items():
        if (name := _RENAMED.get(key, key)) in known:
            found[name] = _class_name(key, value) if key in _CODE else [*value] if isinstance(value, tuple) else value
        elif value not in _NO_EFFECT.get(key, ()):
            raise InputError(f"`{key}` is {str(value)[:60]}, which lit_rl's {algorithm} has no setting for.")
    if "clip_mean" in known and found.get("use_sde"):
        found["clip_mean"] = found.get("clip_mean", _CLIP_MEAN) or None
    elif not found.get("use_sde"):
        unused = ("sde_sample_freq", "clip_mean", *(("log_std_init",) if "clip_mean" in known else ()))
        found = {key: value for key, value in found.items() if key not in unused}
    if "squash_output" in known and isinstance(action_space, spaces.Box) and not found.get("squash_output"):
        radius = (action_space.high - action_space.low) / 2
        if np.isfinite(radius).all() and (shift := float(np.log(radius).mean())) and math.isfinite(shift):
            found["log_std_init"] = round(found.get("log_std_init", 0.0) - shift, 4)
    return {key: value for key, value in found.items() if key in known}


def _class_name(key: str, value: Any) -> str:
    """From a name such as `nn.ReLU`, or from the text `<class 'torch.nn.modules.activation.ReLU'>`."""
    found = re.fullmatch(r"(?:<class ')?(?:th|torch|nn|optim)\.(?:[\w.]+\.)?(\w+)(?:'>)?", str(value))
    if not (found and isinstance(getattr(_CODE[key], found[1], None), type)):
        raise InputError(f"`{key}` is {str(value)[:60]}, which is no class of PyTorch's.")
    return found[1]
