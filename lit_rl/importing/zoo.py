"""An entry of the RL Baselines3 Zoo's YAML files as a config of ours."""

import ast
import os
import warnings
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import yaml

from lit_rl.core.loading import BUNDLED
from lit_rl.importing import settings
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.adapters.factory import EnvFactory

_POLICIES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")
_THEIR_WRAPPERS = ("rl_zoo3.", "stable_baselines3.", "sb3_contrib.")


def from_zoo(path: str | os.PathLike[str], env: str, algorithm: str | None = None) -> dict[str, Any]:
    """The config for one environment's entry, or else for `default`. By default the file names the algorithm."""
    names = {name.lower(): name for name in settings.DEFAULTS}
    algorithm = names[checks.choice("the algorithm (--model)", (algorithm or Path(path).stem).lower(), *names)]
    try:
        entries = yaml.safe_load(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from None
    is_atari = "NoFrameskip" in env or "ALE/" in env
    name = next(
        (key for key in (env, "atari" if is_atari else "default") if isinstance(entries, dict) and key in entries), None
    )
    if name is None or not isinstance(entries[name], dict):
        raise InputError(f"{path} has no entry for {env}.")
    if name == "default":
        warnings.warn(f"{path} has no entry for {env}, so this is its untuned `default`.", stacklevel=2)
    try:
        return _config(dict(entries[name]), env, algorithm)
    except InputError as error:
        raise InputError(f"{path}, {name}: {error}") from None


def _config(entry: dict[str, Any], env: str, algorithm: str) -> dict[str, Any]:
    checks.choice("policy", entry.pop("policy", _POLICIES[0]), *_POLICIES)
    data = {"env": env, "num_envs": entry.pop("n_envs", 1)}
    data |= {"env_kwargs": keywords} if (keywords := _keywords(entry, "env_kwargs")) else {}
    data |= {"wrappers": wrappers} if (wrappers := _wrappers(entry)) else {}
    own = {"total_timesteps": checks.count("n_timesteps", _number(entry.pop("n_timesteps", None)))}
    own |= _normalisers(entry) | _noise(entry) | _hindsight(entry)
    policy = _keywords(entry, "policy_kwargs")
    given = {key: _number(value) for key, value in entry.items()} | policy
    arguments = settings.convert(algorithm, given, _action_space(data) if algorithm in ("PPO", "A2C") else None) | own
    arguments = {key: int(value) if key.endswith("_size") else value for key, value in arguments.items()}
    BUNDLED[algorithm](**arguments)  # refuses a bad value now
    return {"model": {"class_path": algorithm, "init_args": arguments}, "data": data}


def _number(value: Any) -> Any:
    """YAML leaves 3e-4 as text. `lin_3e-4` falls from that to 0."""
    with suppress(ValueError):
        if isinstance(value, str):
            number = float(value.removeprefix("lin_"))
            return {"kind": "linear", "start": number} if value.startswith("lin_") else number
    return value


def _keywords(entry: dict[str, Any], key: str) -> dict[str, Any]:
    """Take a dict out of an entry, where it may be Python's text."""
    if not isinstance(found := _parsed(key, entry.pop(key, None) or {}), dict):
        raise InputError(f"`{key}` must be a dict, not {found!r}.")
    return found


def _parsed(key: str, value: Any) -> Any:
    """Literals, calls of `dict`, and names, which stay text."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
                return {each.arg: read(each.value) for each in keywords}
            case ast.Dict(keys, values):
                return {ast.literal_eval(name or node): read(each) for name, each in zip(keys, values, strict=True)}
            case ast.List(items) | ast.Tuple(items):
                return [*map(read, items)]
            case ast.Name() | ast.Attribute():
                return ast.unparse(node)
        return ast.literal_eval(node)

    try:
        return read(ast.parse(value.strip(), mode="eval").body) if isinstance(value, str) else value
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        raise InputError(f"`{key}` has code beyond plain values and `dict(...)`: {value[:80]}") from None


def _normalisers(entry: dict[str, Any]) -> dict[str, bool]:
    given = _parsed("normalize", entry.pop("normalize", False))
    options = given if isinstance(given, Mapping) else dict.fromkeys(("norm_obs", "norm_reward"), given)
    for key in options:
        checks.choice("a key of normalize", key, "norm_obs", "norm_reward")
    return {
        "normalize_observations": options.get("norm_obs", True),
        "normalize_rewards": options.get("norm_reward", True),
    }


def _noise(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("noise_type") is None:
        return {}
    kind = checks.choice("noise_type", str(entry.pop("noise_type")).strip(), "normal", "ornstein-uhlenbeck")
    return {"action_noise": {"kind": kind, "sigma": checks.number("noise_std", _number(entry.pop("noise_std", None)))}}


def _hindsight(entry: dict[str, Any]) -> dict[str, Any]:
    if checks.choice("replay_buffer_class", entry.pop("replay_buffer_class", None), None, "HerReplayBuffer") is None:
        return {}
    return {"hindsight": _keywords(entry, "replay_buffer_kwargs") or True}


def _wrappers(entry: dict[str, Any]) -> list[Any]:
    """A stack of frames gets an axis of its own, which our encoders flatten or take for channels."""
    given, wrappers = entry.pop("env_wrapper", None) or [], list[Any]()
    for wrapper in given if isinstance(given, list) else [given]:
        for name, keywords in wrapper.items() if isinstance(wrapper, dict) else [(wrapper, None)]:
            if str(name).startswith(_THEIR_WRAPPERS):
                raise InputError(f"`env_wrapper` has {name}, which lit_rl has no equal of.")
            own = ":".join(str(name).rsplit(".", 1))
            wrappers.append({own: keywords} if keywords else own)
    if frames := entry.pop("frame_stack", None):
        wrappers.append({"FrameStackObservation": {"stack_size": frames, "padding_type": "zero"}})
    return wrappers


def _action_space(data: Mapping[str, Any]) -> Any:
    """Without the wrappers, whose modules a conversion must not import."""
    try:
        with closing(EnvFactory(data["env"], data.get("env_kwargs"), []).open(1, 0)) as envs:
            return envs.action_space
    except InputError, ImportError:
        warnings.warn(f"{data['env']} is not installed, so `log_std_init` is for actions from -1 to 1.", stacklevel=2)
        return None
