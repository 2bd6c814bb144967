"""Train Stable-Baselines3 with the settings of an off-policy config, and evaluate it as `learning.py` does."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import gymnasium as gym
import stable_baselines3
import torch
import yaml
from libraries import peer_settings


def play(model: Any, env: gym.Env[Any, Any], seed: int) -> float:
    (observation, _), total, done = env.reset(seed=seed), 0.0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(model.predict(observation, deterministic=True)[0])
        total, done = total + float(reward), terminated or truncated
    return total


def train(config: dict[str, Any], steps: int, seed: int) -> float:
    """The mean return of the final weights over the episodes with seeds 0 to 49."""
    env = gym.make(config["data"]["env"])
    # YAML reads `3e-4` as text.
    settings = {name: float(v) if isinstance(v, str) else v for name, v in config["model"]["init_args"].items()}
    del settings["total_timesteps"]
    algorithm = getattr(stable_baselines3, config["model"]["class_path"])
    model = algorithm("MlpPolicy", env, seed=seed, device="cpu", **peer_settings(settings, env.action_space))
    model.learn(steps)
    return statistics.mean(play(model, env, episode) for episode in range(50))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for chosen in args.seeds:
        result = train(yaml.safe_load(args.config.read_bytes()), args.steps, chosen)
        print(f"{args.config}, seed {chosen}: {result:.1f}", flush=True)
