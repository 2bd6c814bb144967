"""Tours and routes as files, tables and pictures. A cycle begins with its depot, and does not repeat it at its end."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from lit_rl_datamodules import Problem
from lit_rl_datamodules.tasks.base import Figure
from lit_rl_envs.routing.maps import Map

MOST_LABELS = 60


def tour_file(problem: Problem, tour: Sequence[int], cost: float) -> str:
    """TSPLIB's format, with the numbers that the instance's file has, or else from 1."""
    header = {"NAME": " ".join(problem.name.split()), "COMMENT": f"Length {cost:.12g}", "TYPE": "TOUR"}
    lines = [f"{key} : {value}" for key, value in (header | {"DIMENSION": len(tour)}).items()]
    return "\n".join([*lines, "TOUR_SECTION", *(str(problem.source.number(node)) for node in tour), "-1", "EOF\n"])


def solution_file(problem: Problem, routes: Sequence[Sequence[int]], cost: float) -> str:
    """CVRPLIB's format, in which nodes count from 0."""
    lines = [f"Route #{number}: {' '.join(map(str, route))}" for number, route in enumerate(routes, 1)]
    return "\n".join([*lines, f"Cost {cost:.12g}\n"])


def rows(source: Map, cycles: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
    """A row for each stop, and for the depot at both ends of a route."""
    found, globe = [], source.on_globe()
    places, axes = (source.points, ("x", "y")) if globe is None else (globe, ("lat", "lon"))
    for number, cycle in enumerate(cycles, 1):
        walk = [*cycle, cycle[0]]
        legs = [0.0, *source.ways(walk[:-1], walk[1:]).tolist()]
        for stop, (node, leg, total) in enumerate(zip(walk, legs, accumulate(legs), strict=True)):
            row: dict[str, Any] = {"route": number, "stop": stop, "name": source.label(node)}
            row |= {} if places is None else dict(zip(axes, places[node].tolist(), strict=True))
            row |= {"demand": source.demand[node] * source.load_unit} if source.demand else {}
            found.append(row | {"leg": leg, "distance": total})
    return found


def draw(source: Map, cycles: Sequence[Sequence[int]], figure: Figure) -> None:
    """Each cycle in a colour of its own."""
    axes, globe = figure.subplots(), source.on_globe()
    points, size = source.flat() if globe is None else globe[:, ::-1], 4 if len(source) <= 200 else 1.5
    for index, cycle in enumerate(cycles):
        axes.plot(*points[[*cycle, cycle[0]]].T, "o-", markersize=size, linewidth=1.2, color=f"C{index}")
    if source.demand:
        axes.plot(*points[source.depot], "ks", markersize=9, label="depot")
        axes.legend()
    for node, place in enumerate(points if len(points) <= MOST_LABELS else ()):
        label = source.names[node][:20] if source.names else str(node)
        axes.annotate(label, place, xytext=(3, 3), textcoords="offset points", fontsize=7, parse_math=False)
    if globe is not None:
        axes.set(xlabel="longitude", ylabel="latitude")
    elif source.points is not None:
        axes.set(xlabel="x", ylabel="y")
    else:
        axes.set(xlabel="a layout that is estimated from the distances", xticks=[], yticks=[])
    # A degree of longitude is shorter than one of latitude.
    aspect = 1.0 if globe is None else 1 / max(0.2, np.cos(np.radians(globe[:, 0].mean())))
    axes.set_aspect(aspect, adjustable="datalim")
