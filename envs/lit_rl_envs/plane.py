"""Tensor operations that the bundled tasks share, most of them on points in the unit square."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl_datamodules.tasks.base import Batch, TensorTask, column_major
from lit_rl_envs.reading import Floats

MAX_NODES = 2000
"""The policy's time grows with the square of this number."""


def features(*shape: int) -> spaces.Box:
    """The space of an array of features, which are bounded only nominally."""
    return spaces.Box(-1e6, 1e6, shape, np.float32)


def distance(first: Tensor, second: Tensor) -> Tensor:
    """The Euclidean distances between two sets of [..., 2] points, which broadcast."""
    across, up = first[..., 0] - second[..., 0], first[..., 1] - second[..., 1]
    return (across * across + up * up).sqrt()


def pick(values: Tensor, index: Tensor) -> Tensor:
    """From [B, N, ...] values, the [B, ...] at [B] indices."""
    return column_major(values[torch.arange(len(index), device=index.device), index])


def marks(index: Tensor, count: int) -> Tensor:
    """[B, count] flags that are true at [B] indices."""
    return index.unsqueeze(1) == torch.arange(count, device=index.device)


def states_along(task: TensorTask, instance: Batch, actions: Tensor) -> list[Batch]:
    """The T + 1 states through which [T, ...] actions lead a batch of one, beginning with the first."""
    states = [task.reset(instance)]
    for action in actions:
        states.append(task.step(instance, states[-1], action[None])[0])
    return states


def symmetries(instance: Batch, *keys: str) -> list[Batch]:
    """The eight rotations and reflections of the square (Kwon et al. 2020, table 1), applied to `keys`."""

    def image(points: Tensor, swap: bool, flip_x: bool, flip_y: bool) -> Tensor:
        x, y = points.flip(-1).unbind(-1) if swap else points.unbind(-1)
        return torch.stack([1 - x if flip_x else x, 1 - y if flip_y else y], -1)

    ways = [(bool(way & 4), bool(way & 2), bool(way & 1)) for way in range(8)]
    return [instance | {key: image(instance[key], *way) for key in keys} for way in ways]


def into_square(points: Floats, least_side: float = 0.0) -> tuple[Tensor, float]:
    """[N, 2] points in the middle of the unit square with their shape kept, and the side that became 1."""
    low, high = points.min(0), points.max(0)
    side = max(float((high - low).max()), least_side) or 1.0
    return torch.from_numpy((points - (low + high) / 2) / side + 0.5), side
