"""One curve for several seeds: the interquartile mean and its bootstrap interval, as in Agarwal et al. (2021)."""

import os
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lit_rl.curves.groups import folders_of, read_groups
from lit_rl.curves.runs import Array
from lit_rl.runs.layout import SECONDS, STEPS
from lit_rl.runs.outputs import PathLike
from lit_rl_datamodules import InputError, checks

Axis = Literal["steps", "time"]

RESAMPLES = 2000
MAX_POINTS = 200
"""A run with more values than this is averaged over as many equal stretches of the axis."""


class Curve(NamedTuple):
    """One metric of one group of runs."""

    label: str
    task: str
    """The runs' `data.env`."""
    metric: str
    runs: list[tuple[Array, Array]]
    """Each run's own x and values."""
    x: Array
    """Environment steps or seconds, over the range that every run covers. Empty if there is no such range."""
    iqm: Array
    low: Array
    """With `high`, the interval. For a single run both equal `iqm`."""
    high: Array


def iqm(values: ArrayLike) -> Array:
    """The mean along the last axis without the lowest and the highest quarter, each rounded down."""
    ordered = np.sort(np.asarray(values, dtype=np.float64))
    count = ordered.shape[-1]
    return np.asarray(ordered[..., count // 4 : count - count // 4].mean(-1))


def interval(values: Array, confidence: float = 0.95, seed: int = 0) -> tuple[Array, Array]:
    """The percentile bootstrap interval of `iqm` for each row of [points, runs] values, whatever the runs' order."""
    count, tail = values.shape[1], (1 - confidence) / 2
    picks = np.random.default_rng(seed).integers(count, size=(RESAMPLES, count))
    bounds = [np.quantile(iqm(row[picks]), (tail, 1 - tail)) for row in np.sort(values)]
    low, high = np.reshape(bounds, (-1, 2)).T
    return low, high


def learning_curves(
    folders: PathLike | Sequence[PathLike],
    metrics: str | Sequence[str] | None = None,
    *,
    x: Axis = "steps",
    labels: Sequence[str] | None = None,
    confidence: float = 0.95,
    seed: int = 0,
) -> list[Curve]:
    """Summarise runs, with a curve for each metric and each group of runs that differ only in their seeds.

    Args:
        folders: Run folders, or folders with runs at any depth.
        metrics: Logged names. The default is `val/return`, or `train/return` if no run validates.
        x: "steps" of the environments, or the "time" spent training, in seconds.
        labels: One for each of `folders`. The runs of a label are then one group on each task, whatever their settings.
        confidence: The share of the bootstrap's results that the interval holds.
        seed: Decides the bootstrap's resamples.
    """
    axis = STEPS if checks.choice("x", x, "steps", "time") == "steps" else SECONDS
    confidence, seed = checks.number("confidence", confidence, high=1), checks.count("seed", seed, 0)
    places = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    groups = read_groups(places, [labels] if isinstance(labels, str) else labels)
    logged = set().union(*(run.names for group in groups for run in group.runs))
    curves = []
    for metric in _chosen([metrics] if isinstance(metrics, str) else metrics, logged):
        lacking = []
        for label, runs in groups:
            series = [run.series(metric, axis) for run in runs]
            lacking += [run for run, (at, _) in zip(runs, series, strict=True) if not len(at)]
            if own := [_thinned(*pair) for pair in series if len(pair[0])]:
                grid = _shared_points([at for at, _ in own])
                values = np.stack([np.interp(grid, *pair) for pair in own], 1)
                low, high = interval(values, confidence, seed)
                curves.append(Curve(label, runs[0].env, metric, own, grid, iqm(values), low, high))
        if lacking:
            warnings.warn(f"Left out for want of {metric}: {folders_of(lacking)}.", stacklevel=2)
    return curves


def _chosen(metrics: Sequence[str] | None, logged: set[str]) -> list[str]:
    if not logged:
        raise InputError("The runs have logged nothing yet.")
    wanted = list(dict.fromkeys(metrics or ["val/return" if "val/return" in logged else "train/return"]))
    if missing := [metric for metric in wanted if metric not in logged]:
        raise InputError(f"No run has logged {', '.join(missing)}. They have: {', '.join(sorted(logged))}.")
    return wanted


def _thinned(x: Array, y: Array) -> tuple[Array, Array]:
    if len(x) <= MAX_POINTS:
        return x, y
    counts, x_sums, y_sums = (np.histogram(x, MAX_POINTS, weights=weights)[0] for weights in (None, x, y))
    filled = counts > 0
    return x_sums[filled] / counts[filled], y_sums[filled] / counts[filled]


def _shared_points(axes: Sequence[Array]) -> Array:
    """The points of any run that lie within the range of every run, so that no value is extrapolated."""
    points = np.unique(np.concatenate(axes))
    points = points[(points >= max(x[0] for x in axes)) & (points <= min(x[-1] for x in axes))]
    return points if len(points) <= 2 * MAX_POINTS else np.linspace(points[0], points[-1], 2 * MAX_POINTS)
