"""One file for each algorithm."""

from lit_rl.algorithms.ddpg import DDPG
from lit_rl.algorithms.dqn import DQN
from lit_rl.algorithms.pomo import POMO
from lit_rl.algorithms.ppo import PPO
from lit_rl.algorithms.sac import SAC
from lit_rl.algorithms.td3 import TD3
from lit_rl.core.algorithm import load as load  # TEMPORARY
from lit_rl.core.loading import BUNDLED

__all__ = ["DDPG", "DQN", "POMO", "PPO", "SAC", "TD3"]

BUNDLED.update({name: globals()[name] for name in __all__})
