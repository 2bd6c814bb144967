"""Environments as Lightning data: the task, the collector and the datasets that algorithms learn from."""

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.collector import Actor, Collector
from lit_rl_datamodules.collection.datasets import EvaluationDataset, RolloutDataset
from lit_rl_datamodules.collection.groups import Decisions, GroupDataset, Groups
from lit_rl_datamodules.collection.rollout import Cycle, Episode, Rollout
from lit_rl_datamodules.datamodule import EnvDataModule
from lit_rl_datamodules.offline_datamodule import OfflineDataModule
from lit_rl_datamodules.replay.dataset import ReplayCycle, ReplayDataset
from lit_rl_datamodules.replay.n_step import Transitions
from lit_rl_datamodules.replay.samplers import PrioritizedSampler, Sampler, UniformSampler
from lit_rl_datamodules.replay.storage import Replay
from lit_rl_datamodules.source import DataSource
from lit_rl_datamodules.tasks.base import Problem, TensorTask
from lit_rl_datamodules.tasks.effort import Effort
from lit_rl_datamodules.tasks.gymnasium_env import TaskEnv, register_task

__all__ = [
    "Actor",
    "Collector",
    "Cycle",
    "DataSource",
    "Decisions",
    "Effort",
    "EnvDataModule",
    "Episode",
    "EvaluationDataset",
    "GroupDataset",
    "Groups",
    "InputError",
    "OfflineDataModule",
    "PrioritizedSampler",
    "Problem",
    "Replay",
    "ReplayCycle",
    "ReplayDataset",
    "Rollout",
    "RolloutDataset",
    "Sampler",
    "TaskEnv",
    "TensorTask",
    "Transitions",
    "UniformSampler",
    "register_task",
]
