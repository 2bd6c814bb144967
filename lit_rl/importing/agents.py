"""A zip that Stable-Baselines3 has saved as a model of ours."""

import base64
import io
import json
import os
import pickletools
import re
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import keywords
from lit_rl.core.loading import BUNDLED
from lit_rl.importing import settings, weights
from lit_rl.networks.moments import EPSILON, Moments, OffsetMoments
from lit_rl_datamodules import EnvDataModule, InputError
from lit_rl_datamodules.adapters.factory import EnvLike
from lit_rl_datamodules.datamodule import spaces_of
from lit_rl_datamodules.offline import files
from lit_rl_datamodules.source import Spaces
from lit_rl_datamodules.support.memory import check_fits

type PathLike = str | os.PathLike[str]

_BY_MODULE = {
    "stable_baselines3.common.policies": "PPO",
    "stable_baselines3.dqn.policies": "DQN",
    "stable_baselines3.sac.policies": "SAC",
    "stable_baselines3.td3.policies": "TD3",
    "sb3_contrib.qrdqn.policies": "QRDQN",
    "sb3_contrib.tqc.policies": "TQC",
    "sb3_contrib.crossq.policies": "CrossQ",
}
_SAME_NAMES = (
    *("learning_rate", "gamma", "gae_lambda", "n_steps", "batch_size", "n_epochs", "clip_range", "clip_range_vf"),
    *("ent_coef", "vf_coef", "max_grad_norm", "normalize_advantage", "target_kl", "use_sde", "sde_sample_freq"),
    *("buffer_size", "learning_starts", "tau", "gradient_steps", "target_update_interval", "policy_delay"),
    *("exploration_initial_eps", "exploration_final_eps", "exploration_fraction", "top_quantiles_to_drop_per_net"),
    *("target_policy_noise", "target_noise_clip", "train_freq", "action_noise", "target_entropy"),
)
"""The attributes in their file that are arguments of ours."""
_OF_HINDSIGHT = ("n_sampled_goal", "goal_selection_strategy")


def from_sb3(
    path: PathLike, env: EnvLike | EnvDataModule, normalizer: PathLike | None = None, **kwargs: Any
) -> Algorithm:
    """A model that acts as the saved one does, and can go on training. Its optimisers and replay begin anew.

    Args:
        path: The zip of PPO, A2C, DQN, QR-DQN, SAC, TQC, CrossQ, TD3 or DDPG.
        env: What it was trained on, which gives the spaces. For keywords or wrappers, give an `EnvDataModule`.
        normalizer: If it was trained under `VecNormalize`, a `.npz` file with the statistics of that.
        kwargs: Arguments in place of the saved ones.
    """
    data, saved, variables = _read(path)
    algorithm, statistics = _algorithm(data, path), {} if normalizer is None else files.read(normalizer).arrays
    if data.get("_last_original_obs") and algorithm in ("PPO", "A2C") and normalizer is None:
        raise InputError(f"{path} was trained under VecNormalize. Give its statistics as `normalizer`.")
    with closing((env if isinstance(env, EnvDataModule) else EnvDataModule(env)).factory.open(1, 0)) as envs:
        own = spaces_of(envs)
    _check_actions(data, own)
    arguments = settings.convert(algorithm, _arguments(algorithm, data, kwargs), own.action)
    arguments |= {"net_arch": weights.net_arch(algorithm, saved), "normalize_rewards": "return_var" in statistics}
    arguments["normalize_observations"] = any(key.endswith("mean") for key in statistics)
    model: Any = BUNDLED[algorithm](**arguments | kwargs)
    with torch.random.fork_rng(devices=[]):
        model.use_spaces(own)
    weights.copy_into(model, algorithm, saved)
    if "log_ent_coef" in variables:
        model.log_temperature[0].data.copy_(variables["log_ent_coef"][0])
    if hasattr(model, "reward_unit"):  # their values are in plain rewards
        model.reward_unit = 1.0
    _set_statistics(model, statistics)
    result: Algorithm = model
    return result


def saved_num_envs(path: PathLike) -> Any:
    """How many environments the agent was trained in at once."""
    return _read(path)[0].get("n_envs")


def _read(path: PathLike) -> tuple[dict[str, Any], weights.Saved, dict[str, Any]]:
    """The settings, of which those that are pickled stay text, the policy's weights, and SAC's temperature."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_fits(sum(member.file_size for member in archive.infolist()), str(path), "Check the file")
            parts = (archive.read(name) for name in ("policy.pth", "pytorch_variables.pth"))
            policy, variables = (torch.load(io.BytesIO(part), "cpu", weights_only=True) for part in parts)
            return dict(json.loads(archive.read("data"))), weights.Saved(policy), dict(variables)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}.") from None
    except Exception as error:  # a damaged file fails in many ways, from KeyError to UnpicklingError
        raise InputError(f"{path} is not an agent that Stable-Baselines3 has saved, or it is damaged.") from error


def _algorithm(data: Mapping[str, Any], path: PathLike) -> str:
    if not (name := _BY_MODULE.get(module := data.get("policy_class", {}).get("__module__"))):
        raise InputError(f"{path} has a policy from {module}, which is none of {', '.join(settings.DEFAULTS)}.")
    if name == "TD3" and data.get("policy_kwargs", {}).get("n_critics") == 1 and not data.get("target_noise_clip"):
        return "DDPG"
    return "A2C" if name == "PPO" and "n_epochs" not in data else name


def _check_actions(data: Mapping[str, Any], own: Spaces) -> None:
    """Other bounds would give other actions from the same weights. The file has them as text."""
    for side in ("low", "high") if isinstance(own.action, spaces.Box) else ():
        text = str(data.get("action_space", {}).get(side, "..."))
        saved, given = (
            np.array(re.findall(r"-?(?:inf|[\d.]+(?:e[+-]?\d+)?)", text.replace("...", "")), float),
            getattr(own.action, side),
        )
        if "..." not in text and not (saved.size == given.size and np.allclose(saved, given.ravel(), 1e-4)):
            raise InputError(f"The agent's actions have the {side} bound {text}, but {own.owner} acts in {own.action}.")


def _arguments(algorithm: str, data: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Their keywords, as far as the file has them in plain text."""
    known, found = keywords(BUNDLED[algorithm]), {}
    for name in (name for name in _SAME_NAMES if name in known and name in data and name not in given):
        if isinstance(value := data[name], dict) and (value := _plain(name, value)) is None:
            note = f"`{name}` is saved as code, so it has its default. Give it to train on as before."
            warnings.warn(note, stacklevel=3)
        else:
            found[name] = value
    policy = {key: value for key, value in data.get("policy_kwargs", {}).items() if not key.startswith(":")}
    if not isinstance(found.get("ent_coef", "auto"), str):  # their file has a target that nothing uses
        found.pop("target_entropy", None)
    if algorithm == "A2C" and "optimizer_class" not in policy:
        found["use_rms_prop"] = False
    if "her_replay_buffer" in str(data.get("replay_buffer_class")) and "hindsight" not in given:
        options = data.get("replay_buffer_kwargs", {})
        found["hindsight"] = {key: options[key] for key in _OF_HINDSIGHT if key in options} or True
    if data.get("use_sde_at_warmup"):
        warnings.warn("`use_sde_at_warmup` is left out: the first steps of further training are uniform.", stacklevel=3)
    if isinstance(policy.get("optimizer_kwargs"), str):
        del policy["optimizer_kwargs"]
    return found | {key: value for key, value in policy.items() if key != "net_arch"}


def _plain(name: str, pickled: Mapping[str, Any]) -> Any:
    """The value of a pickled constant, from its text. Listing a pickle's operations runs none of them."""
    if name == "train_freq":
        with suppress(ValueError, StopIteration):
            words = [word for _, word, _ in pickletools.genops(base64.b64decode(pickled.get(":serialized:", "")))]
            count = next(each for each in words[words.index("TrainFreq") :] if isinstance(each, int))
            return [count, next(each for each in words if each in ("step", "episode"))]
    constant = re.fullmatch(r"ConstantSchedule\(val=([\d.e-]+)\)", str(pickled.get("value_schedule")))
    return float(constant[1]) if constant else None


@torch.no_grad()
def _set_statistics(model: Any, statistics: Mapping[str, Any]) -> None:
    """From `mean`, `var` and `count`, which a Dict has after each key and a slash, and from `return_var`."""
    root = model.policy.normalizer
    parts = zip((f"{key}/" for key in root.keys), root.parts, strict=True) if root.keys else [("", root)]
    left = dict(statistics)
    for prefix, part in parts:
        if part.moments is not None:
            mean, variance, count = (left.pop(prefix + name, None) for name in ("mean", "var", "count"))
            _set_moments(part.moments, mean, variance, count, prefix)
    if model.reward_normalizer is not None and "return_var" in left:
        _set_moments(model.reward_normalizer.moments, 0.0, left.pop("return_var"), left.pop("return_count", 1e4), "")
    if left:
        raise InputError(f"The `normalizer` has `{min(left)}`, which lit_rl does not standardise.")


def _set_moments(moments: Moments, mean: Any, variance: Any, count: Any, prefix: str) -> None:
    if any(each is None for each in (mean, variance, count)) or {np.shape(mean), np.shape(variance)} != {
        moments.mean.shape
    }:
        shape = tuple(moments.mean.shape)
        raise InputError(f"The `normalizer` needs `{prefix}mean` and `var` of shape {shape}, and `count`.")
    moments.mean.copy_(torch.as_tensor(mean))
    moments.variance.copy_(torch.as_tensor(variance))
    moments.scale.copy_((torch.as_tensor(variance, dtype=torch.float64) + EPSILON).rsqrt())
    moments.count.fill_(max(1, int(count)))
    if isinstance(moments, OffsetMoments):
        moments.origin = None
        moments.remainder.copy_(moments.mean)
