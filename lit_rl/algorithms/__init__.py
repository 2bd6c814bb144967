"""One file for each algorithm."""

from lit_rl.algorithms.a2c import A2C
from lit_rl.algorithms.bc import BC
from lit_rl.algorithms.crossq import CrossQ
from lit_rl.algorithms.ddpg import DDPG
from lit_rl.algorithms.dqn import DQN
from lit_rl.algorithms.iql import IQL
from lit_rl.algorithms.pomo import POMO
from lit_rl.algorithms.ppo import PPO
from lit_rl.algorithms.qrdqn import QRDQN
from lit_rl.algorithms.sac import SAC
from lit_rl.algorithms.td3 import TD3
from lit_rl.algorithms.tqc import TQC
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.loading import BUNDLED

__all__ = ["A2C", "BC", "DDPG", "DQN", "IQL", "POMO", "PPO", "QRDQN", "SAC", "TD3", "TQC", "CrossQ"]

BUNDLED.update({cls.__name__: cls for cls in (A2C, BC, CrossQ, DDPG, DQN, IQL, POMO, PPO, QRDQN, SAC, TD3, TQC)})

load = Algorithm.load_from_checkpoint
"""Loads a model of any algorithm. It is offered here, where the bundled ones are sure to be known."""
