"""The timed workloads, in Stable-Baselines3's terms. Every library gets the same updates."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym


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
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[Any, dict[str, Any]], ...] = ()
    workers: int = 0
    normalize: bool = False
    masks: bool = False
    recurrent_size: int = 0
    """That of an LSTM which actor and critic share, and whose gradient reaches through a whole rollout."""
    agents: int = 1
    """With several, `env` is a PettingZoo id."""
    own_env: str | None = None
    """The tensor task that lit_rl steps in place of `env`."""
    peers: tuple[str, ...] = ("stable_baselines3",)


class Slow(gym.Wrapper):  # type: ignore[type-arg]
    """Computes for a millisecond in each step."""

    def step(self, action: Any) -> Any:
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        return super().step(action)


class MaskMethod(gym.Wrapper):  # type: ignore[type-arg]
    """Offers the mask as sb3-contrib wants it."""

    def reset(self, **kwargs: Any) -> Any:
        self._last = super().reset(**kwargs)
        return self._last

    def step(self, action: Any) -> Any:
        self._last = super().step(action)
        return self._last

    def action_masks(self) -> Any:
        return self._last[-1]["action_mask"] if "action_mask" in self._last[-1] else self._last[0]["action_mask"]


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
_REPLAY = {"buffer_size": 1_000_000, "learning_starts": 200, "gamma": 0.99, "gradient_steps": 1, "n_steps": 1}
_CHEETAH = _REPLAY | {"learning_rate": 3e-4, "batch_size": 256, "tau": 0.005, "train_freq": 1, "net_arch": [256, 256]}
_NOISE = {"action_noise": {"kind": "normal", "sigma": 0.1}}
_CROSSQ = _REPLAY | {"learning_rate": 1e-3, "batch_size": 256, "net_arch": {"pi": [256, 256], "qf": [1024, 1024]}}
_A2C = {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0, "ent_coef": 0.0, "net_arch": [64, 64]}
_DQN = _REPLAY | {
    "learning_rate": 1e-4,
    "batch_size": 64,
    "train_freq": 4,
    "target_update_interval": 1000,
    "exploration_fraction": 1e-4,
    "exploration_final_eps": 0.05,
    "net_arch": [64, 64],
}

_ATARI: dict[str, Any] = {
    "env_kwargs": {"frameskip": 1, "repeat_action_probability": 0.0},
    "wrappers": ((gym.wrappers.AtariPreprocessing, {}), (gym.wrappers.FrameStackObservation, {"stack_size": 4})),
}
_PONG, _JAX = "ale_py:ALE/Pong-v5", ("stable_baselines3", "sbx")


def _ppo(env: str, num_envs: int, n_steps: int, batch_size: int, n_epochs: int, cycles: int, **more: Any) -> Workload:
    """The clock starts after one rollout, and runs for `cycles` more."""
    sizes = {"n_steps": n_steps, "batch_size": batch_size, "n_epochs": n_epochs}
    rollout = num_envs * n_steps * more.get("agents", 1)
    return Workload("PPO", env, num_envs, _PPO | sizes | more.pop("settings", {}), rollout, cycles * rollout, **more)


def _tensor(num_envs: int, cycles: int) -> Workload:
    return _ppo("CartPole-v1", num_envs, 128, 32 * num_envs, 4, cycles, own_env="lit_rl/CartPole-v0", peers=("rejax",))


_PLAIN_DQN = {"double": False, "value_loss": "huber", "exploration_steps": 1}
_dqn = Workload("DQN", "CartPole-v1", 1, _DQN, 2000, 10_000, _PLAIN_DQN)
_sac = Workload("SAC", "Pendulum-v1", 1, _CHEETAH | {"net_arch": [64, 64], "batch_size": 64}, 400, 800)

REFERENCE = {
    "ppo-cartpole": _ppo("CartPole-v1", 8, 128, 256, 4, 64, peers=_JAX),
    "ppo-tensor-8": _tensor(8, 400),
    "ppo-tensor-256": _tensor(256, 80),
    "ppo-cheetah": _ppo("HalfCheetah-v5", 1, 2048, 64, 10, 5, peers=_JAX),
    "sac-cheetah": Workload("SAC", "HalfCheetah-v5", 1, _CHEETAH, 400, 800, peers=_JAX),
    "td3-cheetah": Workload("TD3", "HalfCheetah-v5", 1, _CHEETAH | _NOISE | {"policy_delay": 2}, 400, 1000, peers=_JAX),
    "ddpg-cheetah": Workload("DDPG", "HalfCheetah-v5", 1, _CHEETAH | _NOISE, 400, 1000, peers=_JAX),
    "dqn-cartpole": replace(_dqn, peers=_JAX),
    "tqc-cheetah": Workload("TQC", "HalfCheetah-v5", 1, _CHEETAH, 400, 600, peers=_JAX),
    "crossq-cheetah": Workload("CrossQ", "HalfCheetah-v5", 1, _CROSSQ, 230, 120, peers=_JAX),
    "qrdqn-cartpole": Workload("QRDQN", "CartPole-v1", 1, _DQN | {"n_quantiles": 32}, 2000, 10_000, {"double": False}),
    "a2c-cartpole": Workload("A2C", "CartPole-v1", 8, _A2C, 4000, 80_000),
    "ppo-recurrent": _ppo("CartPole-v1", 8, 128, 256, 4, 12, settings={"net_arch": [64]}, recurrent_size=64),
    "ppo-agents": _ppo("mpe/simple_spread-v4", 8, 52, 312, 4, 10, agents=3, workers=2),
}
SURVEY = {
    "ppo-1-env": _ppo("CartPole-v1", 1, 1024, 64, 10, 5),
    "ppo-64-envs": _ppo("CartPole-v1", 64, 64, 1024, 4, 24),
    "ppo-1024-envs": _ppo("CartPole-v1", 1024, 16, 4096, 4, 40),
    "ppo-wide": _ppo("Pendulum-v1", 8, 256, 512, 4, 8, settings={"net_arch": [512, 512]}),
    "ppo-dict": _ppo(
        "Pendulum-v1", 8, 128, 256, 4, 24, wrappers=((gym.wrappers.TimeAwareObservation, {"flatten": False}),)
    ),
    "ppo-masks": _ppo("Taxi-v4", 8, 128, 256, 4, 16, wrappers=((MaskMethod, {}),), masks=True),
    "ppo-normalised": _ppo("Hopper-v5", 8, 128, 256, 4, 16, normalize=True),
    "ppo-workers": _ppo("CartPole-v1", 8, 128, 256, 4, 5, wrappers=((Slow, {}),), workers=2),
    "ppo-atari": _ppo(_PONG, 8, 64, 256, 4, 3, settings={"net_arch": []}, **_ATARI),
    "ppo-energy": _ppo("lit_rl_envs:lit_rl/EnergyDispatch-v0", 16, 48, 256, 4, 8),
    "dqn-64-envs": replace(_dqn, num_envs=64, warm_up=2560, steps=102_400),
    "dqn-prioritised": replace(_dqn, own_settings=_PLAIN_DQN | {"prioritized_replay": True}, steps=6000),
    "dqn-atari": replace(
        _dqn,
        env=_PONG,
        settings=_DQN | {"net_arch": [], "batch_size": 32, "buffer_size": 10_000},
        **_ATARI,
        warm_up=240,
        steps=720,
    ),
    "sac-small": _sac,
    "sac-tensor": replace(_sac, own_env="lit_rl/Pendulum-v0"),
    "td3-64-envs": replace(_sac, algorithm="TD3", settings=_CHEETAH | _NOISE, num_envs=64, warm_up=1280, steps=25_600),
}
FOR_GPU = {"ppo-tensor-8192": _tensor(8192, 20)}
WORKLOADS = REFERENCE | SURVEY | FOR_GPU
POMO = {"pomo-tsp20": "--task=TSP", "pomo-cvrp20": "--task=CVRP"}
"""The workloads of `pomo_runners.py`, with their flags."""
