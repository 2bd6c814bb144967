"""An instance of a routing problem, and TSPLIB's distances between its points (Reinelt 1995, section 2)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lit_rl_datamodules import InputError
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
    """Halves round up, as the format demands. NumPy would round them to the even number."""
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
"""For each EDGE_WEIGHT_TYPE, the [K] distances between two sets of [K, 2] points."""


@dataclass
class Map:
    """An instance in its file's units. Nodes count from 0 in the order of their numbers."""

    name: str
    points: Floats
    metric: str = "EXACT"
    demand: list[int] = field(default_factory=list)
    capacity: int = 0
    depot: int = 0

    def length(self, cycle: Sequence[int]) -> float:
        """The way through these nodes and back to the first."""
        stops = self.points[list(cycle)]
        return float(METRICS[self.metric](stops, np.roll(stops, -1, 0)).sum())

    def flat(self) -> Floats:
        """[N, 2] The points in a plane. Places on the globe keep their distance and bearing from their middle."""
        if self.metric != "GEO":
            return self.points
        latitude, longitude = np.radians(degrees(self.points)).T
        radius = np.cos(latitude)  # of each place's circle of latitude
        x, y, z = np.stack([radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)]).mean(1)
        middle, turn = np.arctan2(z, np.hypot(x, y)), longitude - np.arctan2(y, x)
        east = radius * np.sin(turn)
        north = np.cos(middle) * np.sin(latitude) - np.sin(middle) * radius * np.cos(turn)
        up = np.sin(middle) * np.sin(latitude) + np.cos(middle) * radius * np.cos(turn)
        arc, bearing = np.arctan2(np.hypot(east, north), up), np.arctan2(north, east)
        return np.stack([arc * np.cos(bearing), arc * np.sin(bearing)], 1)


def check_kind(found: str, wanted: str) -> None:
    if found != wanted:
        raise InputError(f"this is a {found} instance, but the checkpoint solves {wanted}.")
