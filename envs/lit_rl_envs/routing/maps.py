"""An instance of a routing problem, and TSPLIB's distances between its points (Reinelt 1995, section 2)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import Floats

EARTH_RADIUS = 6378.388
"""In km, as the format fixes it."""
MEAN_RADIUS = 6371.0088
"""In km, for decimal degrees."""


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


def _great_circle(first: Floats, second: Floats) -> Floats:
    (lat1, lon1), (lat2, lon2) = np.radians(first).T, np.radians(second).T
    half_chord = np.sin((lat1 - lat2) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon1 - lon2) / 2) ** 2
    return np.asarray(2 * MEAN_RADIUS * np.arcsin(np.sqrt(half_chord.clip(0, 1))))


METRICS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "EUC_2D": lambda first, second: _nearest(_exact(first, second)),
    "CEIL_2D": lambda first, second: np.ceil(_exact(first, second)),
    "MAN_2D": lambda first, second: _nearest(np.abs(first - second).sum(1)),
    "MAX_2D": lambda first, second: _nearest(np.abs(first - second).max(1)),
    "ATT": lambda first, second: np.ceil(np.sqrt(np.square(first - second).sum(1) / 10)),
    "GEO": _geographic,
    "EXACT": _exact,
    "GREAT_CIRCLE": _great_circle,
}
"""For each EDGE_WEIGHT_TYPE, the [K] distances between two sets of [K, 2] points. The last two are our own."""


@dataclass(eq=False)
class Map:
    """An instance in its file's units. Nodes count from 0 in the order of their numbers, or of their rows."""

    name: str
    points: Floats | None = None
    metric: str = "EXACT"
    matrix: Floats | None = None
    """[N, N] From each row's node to each column's. If there is one, the `points` only show the layout."""
    demand: list[int] = field(default_factory=list)
    capacity: int = 0
    load_unit: float = 1
    """What 1 of these stands for, where the file has fractions."""
    depot: int = 0
    names: list[str] = field(default_factory=list)
    aliases: list[list[str]] = field(default_factory=list)
    """A sheet's other columns of names, by which a sheet of distances may know the stops."""
    numbers: list[int] = field(default_factory=list)
    """Those that a TSPLIB file gives its nodes."""

    def __len__(self) -> int:
        return max(len(part) for part in (self.points, self.matrix, ()) if part is not None)

    def number(self, node: int) -> int:
        return self.numbers[node] if self.numbers else node + 1

    def label(self, node: int) -> str | int:
        """What the file calls a node."""
        return self.names[node] if self.names else self.numbers[node] if self.numbers else node

    def ways(self, starts: ArrayLike, ends: ArrayLike) -> Floats:
        """The [K] distances between two sets of [K] nodes."""
        first, second = np.asarray(starts, int), np.asarray(ends, int)
        if self.matrix is not None:
            return np.asarray(np.where(first == second, 0.0, self.matrix[first, second]))
        assert self.points is not None
        return METRICS[self.metric](self.points[first], self.points[second])

    def distances(self) -> Floats:
        """[N, N] A row at a time, since a metric's intermediate results would take ten times as much memory."""
        nodes = np.arange(len(self))
        return np.array([self.ways(np.full(len(nodes), node), nodes) * (nodes != node) for node in nodes])

    def length(self, cycle: Sequence[int]) -> float:
        """The way through these nodes and back to the first."""
        return float(self.ways(cycle, np.roll(cycle, -1)).sum())

    def directed(self, cycle: list[int]) -> list[int]:
        """The cycle, or the same from its first node backwards if that is shorter."""
        return cycle if self.matrix is None else min(cycle, [cycle[0], *cycle[:0:-1]], key=self.length)

    def on_globe(self) -> Floats | None:
        """[N, 2] Latitudes and longitudes in decimal degrees, if that is what the points are."""
        if self.points is None or self.metric not in ("GEO", "GREAT_CIRCLE"):
            return None
        return degrees(self.points) if self.metric == "GEO" else self.points

    def flat(self) -> Floats:
        """[N, 2] The points in a plane. Places on the globe keep their distance and bearing from their middle."""
        if (places := self.on_globe()) is None:
            return _laid_out(self.distances()) if self.points is None else self.points
        latitude, longitude = np.radians(places).T
        radius = np.cos(latitude)  # of each place's circle of latitude
        x, y, z = np.stack([radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)]).mean(1)
        middle, turn = np.arctan2(z, np.hypot(x, y)), longitude - np.arctan2(y, x)
        east = radius * np.sin(turn)
        north = np.cos(middle) * np.sin(latitude) - np.sin(middle) * radius * np.cos(turn)
        up = np.sin(middle) * np.sin(latitude) + np.cos(middle) * radius * np.cos(turn)
        arc, bearing = np.arctan2(np.hypot(east, north), up), np.arctan2(north, east)
        return np.stack([arc * np.cos(bearing), arc * np.sin(bearing)], 1)


def _laid_out(distances: Floats) -> Floats:
    """[N, 2] points about so far apart, by classical multidimensional scaling."""
    from scipy.linalg import eigh  # slow to import

    both_ways = (distances + distances.T) / 2
    # A huge number, which stands for a road that does not exist, would decide the whole layout.
    squares = both_ways.clip(None, 5 * np.median(both_ways) or None) ** 2
    centred = squares.mean(0) + squares.mean(1, keepdims=True) - squares - squares.mean()
    values, vectors = eigh(centred / 2, subset_by_index=[len(squares) - 2, len(squares) - 1])
    vectors *= np.sign(vectors[np.abs(vectors).argmax(0), [0, 1]])  # libraries differ in the sign
    return np.ascontiguousarray((vectors * np.sqrt(values.clip(0)))[:, ::-1])


def check_kind(found: str, wanted: str) -> None:
    if found.removeprefix("A") != wanted:  # ATSP and ACVRP are the asymmetric ones
        raise InputError(f"this is a {found} instance, but the checkpoint solves {wanted}.")
