"""The reference workloads, in Stable-Baselines3's terms. Every library gets the same updates."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    num_envs: int
    settings: dict[str, Any]
    warm_up: int
    """Steps before the clock starts. They include start-up and compilation."""
    steps: int
    """Timed steps."""


_PPO = {
    "learning_rate": 3e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "normalize_advantage": True,
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
}

WORKLOADS = {
    "ppo-cartpole": Workload(
        "PPO", "CartPole-v1", 8, _PPO | {"n_steps": 128, "batch_size": 256, "n_epochs": 4}, 4 * 1024, 96 * 1024
    ),
    "ppo-cheetah": Workload(
        "PPO", "HalfCheetah-v5", 1, _PPO | {"n_steps": 2048, "batch_size": 64, "n_epochs": 10}, 2 * 2048, 10 * 2048
    ),
}
