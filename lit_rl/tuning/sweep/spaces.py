"""What is searched for each algorithm if the user gives no space."""

from typing import Any

from lit_rl.core.arguments import keywords


def _among(*choices: Any) -> dict[str, Any]:
    return {"choices": [*choices]}


_RANGES = {
    "learning_rate": {"low": 1e-4, "high": 5e-3, "log": True},
    "gamma": _among(0.9, 0.95, 0.98, 0.99, 0.995),
    "gae_lambda": _among(0.8, 0.9, 0.95, 1.0),
    "n_epochs": _among(4, 10, 20),
    "clip_range": _among(0.1, 0.2, 0.3),
    "exploration_fraction": {"low": 0.05, "high": 0.5},
    "expectile": _among(0.6, 0.7, 0.8, 0.9),
    "beta": {"low": 0.5, "high": 10, "log": True},
}
"""For every algorithm that has these arguments."""
_ENTROPY = {"ent_coef": {"low": 1e-5, "high": 0.05, "log": True}}
_BY_MARK = {
    "n_epochs": _ENTROPY | {"n_steps": _among(32, 128, 256, 512), "batch_size": _among(64, 128, 256)},
    "gae_lambda": _ENTROPY | {"n_steps": _among(5, 8, 16, 32)},
    "exploration_fraction": {"n_steps": _among(1, 3, 5), "target_update_interval": _among(100, 250, 1000)},
    "buffer_size": {"n_steps": _among(1, 3), "batch_size": _among(128, 256, 512), "tau": _among(0.005, 0.01, 0.02)},
    "group_size": {"batch_size": _among(16, 32, 64)},
}
"""For the first of these arguments that an algorithm has, by which its family is told."""


def default_space(algorithm: type) -> dict[str, Any]:
    known = keywords(algorithm)
    ranges = _RANGES | next((own for mark, own in _BY_MARK.items() if mark in known), {})
    return {f"model.{name}": each for name, each in ranges.items() if name in known}
