"""One file for each algorithm."""

from lit_rl.algorithms.ddpg import DDPG
from lit_rl.algorithms.dqn import DQN
from lit_rl.algorithms.pomo import POMO
from lit_rl.algorithms.ppo import PPO
from lit_rl.algorithms.sac import SAC
from lit_rl.algorithms.td3 import TD3
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.loading import BUNDLED

__all__ = ["DDPG", "DQN", "POMO", "PPO", "SAC", "TD3"]

BUNDLED.update({cls.__name__: cls for cls in (DDPG, DQN, POMO, PPO, SAC, TD3)})

load = Algorithm.load_from_checkpoint
"""Loads a model of any algorithm. It is offered here, where the bundled ones are sure to be known."""
