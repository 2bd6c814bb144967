"""The reference workloads, in Stable-Baselines3's terms. Every library gets the same updates."""

from dataclasses import dataclass, field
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
    own_settings: dict[str, Any] = field(default_factory=dict)
    """What makes lit_rl do as the peers do."""


_PPO = {
    "learning_rate": 3e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "normalize_advantage": True,
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    "net_arch": [64, 64],
}
_REPLAY = {"buffer_size": 1_000_000, "learning_starts": 200, "gamma": 0.99, "gradient_steps": 1}
_CHEETAH = _REPLAY | {"learning_rate": 3e-4, "batch_size": 256, "tau": 0.005, "train_freq": 1, "net_arch": [256, 256]}
_NOISE = {"action_noise": {"kind": "normal", "sigma": 0.1}}
_DQN = _REPLAY | {
    "learning_rate": 1e-4,
    "batch_size": 64,
    "train_freq": 4,
    "target_update_interval": 1000,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.05,
    "net_arch": [64, 64],
}

WORKLOADS = {
    "ppo-cartpole": Workload(
        "PPO", "CartPole-v1", 8, _PPO | {"n_steps": 128, "batch_size": 256, "n_epochs": 4}, 4 * 1024, 96 * 1024
    ),
    "ppo-cheetah": Workload(
        "PPO", "HalfCheetah-v5", 1, _PPO | {"n_steps": 2048, "batch_size": 64, "n_epochs": 10}, 2 * 2048, 10 * 2048
    ),
    "sac-cheetah": Workload("SAC", "HalfCheetah-v5", 1, _CHEETAH, 400, 1600),
    "td3-cheetah": Workload("TD3", "HalfCheetah-v5", 1, _CHEETAH | _NOISE | {"policy_delay": 2}, 400, 1600),
    "ddpg-cheetah": Workload("DDPG", "HalfCheetah-v5", 1, _CHEETAH | _NOISE, 400, 1600),
    "dqn-cartpole": Workload("DQN", "CartPole-v1", 1, _DQN, 2000, 18_000, {"double": False}),
}
