"""The names that `lit_rl` offers."""

from lit_rl.algorithms import DDPG, DQN, POMO, PPO, SAC, TD3, load
from lit_rl.core.agent import Agent
from lit_rl.core.algorithm import Algorithm
from lit_rl.curves.figure import plot_curves
from lit_rl.curves.summary import learning_curves
from lit_rl.exporting.writing import export
from lit_rl.playback.episodes import play
from lit_rl.playback.video import ValidationVideo
from lit_rl.runs.callbacks.episodes import SaveEpisodes
from lit_rl.runs.run_dir import RunDir
from lit_rl.solving.solver import Solver, solve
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
    "Agent",
    "Algorithm",
    "Cycle",
    "EnvDataModule",
    "Episode",
    "Groups",
    "InputError",
    "Problem",
    "Rollout",
    "RunDir",
    "SaveEpisodes",
    "SearchEnv",
    "Solver",
    "TaskEnv",
    "TensorTask",
    "Transitions",
    "ValidationVideo",
    "export",
    "learning_curves",
    "load",
    "play",
    "plot_curves",
    "register_task",
    "solve",
    "tune",
]
