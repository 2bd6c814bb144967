"""TSPLIB's distance functions (Reinelt 1995, section 2), between [K, 2] pairs of points."""

from collections.abc import Callable

import numpy as np

from lit_rl_envs.reading import Floats

EARTH_RADIUS = 6378.388
"""In km, as the format fixes it."""


def degrees(points: Floats) -> Floats:
    """From TSPLIB's DDD.MM, degrees and minutes."""
    whole = np.trunc(points)
    return whole + 5 * (points - whole) / 3


def _exact(first: Floats, second: Floats) -> Floats:
    return np.hypot(first[:, 0] - second[:, 0], first[:, 1] - second[:, 1])


def _nearest(values: Floats) -> Floats:
    return np.floor(values + 0.5)


def _geographic(first: Floats, second: Floats) -> Floats:
    # The format fixes this value of pi.
    (lat1, lon1), (lat2, lon2) = (3.141592 * degrees(points).T / 180 for points in (first, second))
    q1, q2, q3 = np.cos(lon1 - lon2), np.cos(lat1 - lat2), np.cos(lat1 + lat2)
    arcs: Floats = np.arccos(np.clip(((1 + q1) * q2 - (1 - q1) * q3) / 2, -1, 1))
    return np.floor(EARTH_RADIUS * arcs + 1)


METRICS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "EUC_2D": lambda first, second: _nearest(_exact(first, second)),
    "CEIL_2D": lambda first, second: np.ceil(_exact(first, second)),
    "MAN_2D": lambda first, second: _nearest(np.abs(first - second).sum(1)),
    "MAX_2D": lambda first, second: _nearest(np.abs(first - second).max(1)),
    "ATT": lambda first, second: np.ceil(np.sqrt(np.square(first - second).sum(1) / 10)),
    "GEO": _geographic,
    "EXACT": _exact,
}
