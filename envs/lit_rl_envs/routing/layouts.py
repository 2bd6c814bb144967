"""Random instances that are shaped like real ones: clustered, along streets, stretched, and with uneven demands."""

import numpy as np
from numpy.typing import NDArray

from lit_rl_envs.reading import Floats

MOST_CLUSTERS = 8


def points(count: int, nodes: int, rng: np.random.Generator) -> Floats:
    """[B, N, 2] points that span the unit square, as those of a file do once they are scaled."""

    def each(chance: float) -> NDArray[np.bool_]:
        return rng.random((count, 1, 1)) < chance

    uniform, centres = rng.random((count, nodes, 2)), rng.random((count, MOST_CLUSTERS, 2))
    cluster = rng.integers(0, rng.integers(2, MOST_CLUSTERS + 1, (count, 1, 1)), (count, nodes, 1))
    clustered = np.take_along_axis(centres, cluster, 1)
    clustered += rng.uniform(0.03, 0.1, (count, 1, 1)) * rng.laplace(0, 0.7, uniform.shape)
    share = rng.choice([0.0, 0.0, 0.5, 1.0], (count, 1, 1))
    found = np.where(rng.random((count, nodes, 1)) < share, clustered, uniform)
    lines = np.sqrt(nodes) * rng.uniform(0.7, 2, (count, 1, 2))
    found = np.where(each(0.15), (found * lines).round() / lines + rng.normal(0, 2e-3, found.shape), found)
    found[..., 1:] *= np.where(each(0.3), rng.uniform(0.4, 1, (count, 1, 1)), 1.0)
    found = np.where(each(0.5), found, found[..., ::-1])
    low, high = found.min(1, keepdims=True), found.max(1, keepdims=True)
    return np.asarray((found - (low + high) / 2) / (high - low).max(2, keepdims=True) + 0.5)


def with_depots(places: Floats, rng: np.random.Generator) -> Floats:
    """Move each instance's first point to the middle, move it to a corner, or leave it, with equal chances."""
    kind, corner = rng.integers(3, size=(len(places), 1)), rng.integers(2, size=(len(places), 2))
    places[:, 0] = np.select([kind == 0, kind == 1], [0.5, corner], places[:, 0])
    return places


def loads(count: int, customers: int, rng: np.random.Generator) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """[B, 1 + customers] demands and [B] capacities for routes of 3 to 25 stops, after Uchoa et al. 2017, section 3."""
    low, high = np.array([(1, 1), (1, 10), (5, 10), (1, 100), (50, 100), (1, 30)])[rng.integers(6, size=count)].T
    demand = rng.integers(low[:, None], high[:, None] + 1, (count, 1 + customers))
    is_large = (rng.random((count, 1)) < 0.15) & (rng.random(demand.shape) < 0.2)
    demand = np.where(is_large, 10 * demand, demand)
    demand[:, 0] = 0
    stops = rng.triangular(3, 6, 25, count)
    return demand, np.maximum(np.ceil(stops * demand[:, 1:].mean(1)).astype(np.int64), demand.max(1))
