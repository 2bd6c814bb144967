"""Reinforcement learning as PyTorch Lightning modules."""

from lit_rl.algorithm import Algorithm, load
from lit_rl.algorithms.ddpg import DDPG
from lit_rl.algorithms.dqn import DQN
from lit_rl.algorithms.pomo import POMO
from lit_rl.algorithms.ppo import PPO
from lit_rl.algorithms.sac import SAC
from lit_rl.algorithms.td3 import TD3
from lit_rl.run_dir import RunDir
from lit_rl.solving import Solver, solve
from lit_rl.tuning.env import SearchEnv
from lit_rl.tuning.search import tune
from lit_rl_datamodules import (
    Cycle,
    EnvDataModule,
    Episode,
    Groups,
    InputError,
    Problem,
    Rollout,
    TaskEnv,
    TensorTask,
    Transitions,
    register_task,
)

__all__ = [
    "DDPG",
    "DQN",
    "POMO",
    "PPO",
    "SAC",
    "TD3",
    "Algorithm",
    "Cycle",
    "EnvDataModule",
    "Episode",
    "Groups",
    "InputError",
    "Problem",
    "Rollout",
    "RunDir",
    "SearchEnv",
    "Solver",
    "TaskEnv",
    "TensorTask",
    "Transitions",
    "load",
    "register_task",
    "solve",
    "tune",
]
