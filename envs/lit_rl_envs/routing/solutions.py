"""Checking and drawing tours and routes, in the file's own units."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs.routing.maps import Map
from lit_rl_envs.routing.metrics import METRICS, degrees

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def tour_length(source: Map, tour: Sequence[int]) -> float:
    _each_once(tour, range(len(source.points)))
    return _length(source, tour)


def routes_length(source: Map, routes: Sequence[Sequence[int]]) -> float:
    _each_once([node for route in routes for node in route], set(range(len(source.points))) - {source.depot})
    for route in routes:
        if (load := sum(source.demand[node] for node in route)) > source.capacity:
            raise InputError(f"The route {list(route)} carries {load}, over the capacity {source.capacity}.")
    return _length(source, [node for route in routes if route for node in (source.depot, *route)])


def _each_once(visits: Iterable[int], nodes: Iterable[int]) -> None:
    made, wanted = Counter(visits), Counter(nodes)
    if made != wanted:
        node = min((made - wanted) + (wanted - made))
        raise InputError(f"Node {node} is visited {made[node]} times, not {wanted[node]}.")


def _length(source: Map, cycle: Sequence[int]) -> float:
    stops = source.points[list(cycle)]
    return float(METRICS[source.metric](stops, np.roll(stops, -1, 0)).sum())


def draw(source: Map, cycles: Sequence[Sequence[int]], figure: Figure) -> None:
    axes, on_globe = figure.subplots(), source.metric == "GEO"
    points = degrees(source.points)[:, ::-1] if on_globe else source.points
    size = 4 if len(points) <= 200 else 1.5
    for index, cycle in enumerate(cycles):
        axes.plot(*points[[*cycle, cycle[0]]].T, "o-", markersize=size, linewidth=1.2, color=f"C{index}")
    if source.demand:
        axes.plot(*points[source.depot], "ks", markersize=9, label="depot")
        axes.legend()
    for node, place in enumerate(points if len(points) <= 60 else ()):
        axes.annotate(str(node), place, xytext=(3, 3), textcoords="offset points", fontsize=7)
    axes.set(xlabel="longitude" if on_globe else "x", ylabel="latitude" if on_globe else "y")
    axes.set_aspect("equal", adjustable="datalim")
