"""Random task graphs, and what is worked out about any graph before it is scheduled.

`run` is [B, N, M] run times. `transfer` is [B, N, N], from parent to child, and negative where there is no edge.
"""

import numpy as np
from numpy.typing import NDArray

from lit_rl_envs.reading import Floats

NO_EDGE = -1.0


def generate(
    count: int, tasks: int, speeds: Floats, rng: np.random.Generator, recorded: bool = False
) -> tuple[Floats, Floats]:
    """Layered graphs for machines of [B, M] speeds, in which parents come before their children.

    Each graph draws its own shape, spread of sizes, unlikeness of machines and ratio of transfer to run times, much
    as in Topcuoglu et al. 2002, section 5.2. `recorded` graphs are like those of real runs: stages of very uneven
    widths, run times that follow the speeds, and mostly little data.
    """

    def each(low: float, high: float) -> Floats:
        return np.exp(rng.uniform(np.log(low), np.log(high), (count, 1, 1)))

    depth = np.maximum(2, np.sqrt(tasks) * each(0.5, 2))[:, 0]
    level = np.sort((rng.random((count, tasks)) * depth).astype(int), 1)
    if recorded:
        widths = rng.gamma(0.4, size=(count, 1, tasks)) * (np.arange(tasks) < depth[..., None]) + 1e-12
        level = np.sort((rng.random((count, tasks, 1)) * widths.sum(2, keepdims=True) > widths.cumsum(2)).sum(2), 1)
        level = np.sort(np.where(np.arange(tasks) < depth // 1, np.arange(tasks), rng.permuted(level, axis=1)), 1)
    level = np.cumsum(np.diff(level, axis=1, prepend=level[:, :1]) > 0, 1)
    apart = level[:, None] - level[:, :, None]
    closeness = np.where(apart == 1, 1.0, np.where(apart > 1, 0.1 / np.maximum(apart, 1), 0.0))
    chance = each(0.3, 3) * closeness / np.maximum(closeness.sum(1, keepdims=True), 1)
    draws = rng.random(apart.shape)
    above = np.where(apart == 1, draws, 2.0)
    edges = (draws < chance) | ((apart == 1) & (above == above.min(1, keepdims=True)))  # each task gets a parent

    # Tasks of one level are often runs of one program, and then are alike.
    by_level = np.take_along_axis(rng.standard_normal((count, tasks)), level, 1)[..., None]
    size = np.exp(each(0.1, 1.5) * by_level + each(0.1, 1) * rng.standard_normal(by_level.shape))
    unlike = rng.random((count, 1, 1)) * (rng.random((count, 1, 1)) < 2 / 3) * (not recorded)
    run = size / speeds[:, None] * (1 + unlike * rng.uniform(-0.5, 0.5, (count, tasks, speeds.shape[1])))
    run /= run.mean((1, 2), keepdims=True)
    ratio = np.where(rng.random((count, 1, 1)) < (0.7 if recorded else 0.2), each(1e-3, 0.1), each(0.1, 10))
    return run, np.where(edges, ratio * rng.uniform(0, 2, edges.shape), NO_EDGE)


def prepare(run: Floats, transfer: Floats) -> tuple[dict[str, NDArray[np.generic]], NDArray[np.intp]]:
    """Graphs whose parents come first, sorted by falling `rank`, and the [B, N] former places of their tasks.

    rank: [B, N] The longest way to the end at mean times (Topcuoglu et al. 2002, equation 8).
    ahead: [B, N, M] The least time that must follow a task on each machine (Arabnejad and Barbosa 2014, equation 7).
    heir: [B, N] The child on the longest way, or for a task without children itself.
    """
    rank, ahead, rows = run.mean(2), np.zeros_like(run), np.arange(len(run))[:, None]
    heir = np.zeros(rank.shape, np.int64)
    for task in reversed(range(run.shape[1])):
        edge = transfer[:, task]
        ways = np.where(edge >= 0, edge + rank, -1.0)
        rank[:, task] += ways.max(1).clip(0)
        heir[:, task] = np.where(ways.max(1) < 0, task, ways.argmax(1))
        staying = ahead + run
        best = np.minimum(staying, (staying.min(2) + edge)[..., None])
        ahead[:, task] = np.where(edge[..., None] >= 0, best, 0.0).max(1)
    order = np.argsort(-(rank / np.maximum(rank.max(1, keepdims=True), 1e-300)).round(12), 1, kind="stable")
    return {
        "run": run[rows, order],
        "transfer": transfer[rows[..., None], order[..., None], order[:, None]],
        "rank": rank[rows, order],
        "ahead": ahead[rows, order],
        "heir": order.argsort(1)[rows, heir[rows, order]],
    }, order
