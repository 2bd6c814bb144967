"""Environments as Lightning data: the task, the collector and the datasets that algorithms learn from."""

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collector import Actor, Collector
from lit_rl_datamodules.datamodule import EnvDataModule
from lit_rl_datamodules.datasets import EvaluationDataset, RolloutDataset
from lit_rl_datamodules.groups import Decisions, GroupDataset, Groups
from lit_rl_datamodules.replay import Replay, Transitions
from lit_rl_datamodules.replay_dataset import ReplayCycle, ReplayDataset
from lit_rl_datamodules.rollout import Cycle, Episode, Rollout
from lit_rl_datamodules.task_env import TaskEnv, register_task
from lit_rl_datamodules.tasks import Problem, TensorTask

__all__ = [
    "Actor",
    "Collector",
    "Cycle",
    "Decisions",
    "EnvDataModule",
    "Episode",
    "EvaluationDataset",
    "GroupDataset",
    "Groups",
    "InputError",
    "Problem",
    "Replay",
    "ReplayCycle",
    "ReplayDataset",
    "Rollout",
    "RolloutDataset",
    "TaskEnv",
    "TensorTask",
    "Transitions",
    "register_task",
]
