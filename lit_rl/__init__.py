"""Reinforcement learning as PyTorch Lightning modules."""

from lit_rl.algorithm import Algorithm, load
from lit_rl.algorithms.ppo import PPO
from lit_rl_datamodules import EnvDataModule, Episode, InputError, Rollout

__all__ = ["PPO", "Algorithm", "EnvDataModule", "Episode", "InputError", "Rollout", "load"]
