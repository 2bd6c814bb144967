"""Classical construction heuristics."""

import numpy as np
import torch
from torch import Tensor

from lit_rl_envs.plane import distance, marks, pick


def farthest_insertion(points: Tensor) -> Tensor:
    """[B, N] tours (Rosenkrantz et al. 1977). The city farthest from the tour joins it where that adds least."""
    gaps, count = distance(points.unsqueeze(1), points.unsqueeze(2)), points.shape[1]
    tour = gaps.amax(2).argmax(1, keepdim=True)
    to_tour = pick(gaps, tour[:, 0]).masked_fill(marks(tour[:, 0], count), -1)
    for size in range(1, count):
        city = to_tour.argmax(1)
        to_city, stops = pick(gaps, city), points.gather(1, tour.unsqueeze(2).expand(-1, -1, 2))
        near = to_city.gather(1, tour)
        after = (near + near.roll(-1, 1) - distance(stops, stops.roll(-1, 1))).argmin(1, keepdim=True)
        places = torch.arange(size + 1, device=points.device)
        shifted = tour.gather(1, places - (places > after).long())
        tour = torch.where(places == after + 1, city.unsqueeze(1), shifted)
        to_tour = torch.minimum(to_tour, to_city).masked_fill(marks(city, count), -1)
    return tour


def savings(points: Tensor, demand: Tensor, capacity: Tensor) -> Tensor:
    """[B, 2 N] walks (Clarke and Wright 1964, parallel version): each route and then the depot, padded with it."""
    walks = torch.zeros(len(points), 2 * points.shape[1], dtype=torch.int64)
    for row, walk in enumerate(walks):
        routes = _merge(points[row].cpu(), demand[row].tolist(), int(capacity[row]))
        nodes = [node for route in routes for node in (*route, 0)]
        walk[: len(nodes)] = torch.tensor(nodes)
    return walks.to(points.device)


def _merge(points: Tensor, demand: list[int], capacity: int) -> list[list[int]]:
    """Join routes end to end, in the order of what that saves."""
    gaps = distance(points.unsqueeze(0), points.unsqueeze(1)).numpy()
    firsts, seconds = (index + 1 for index in np.triu_indices(len(points) - 1, 1))
    order = np.argsort(gaps[firsts, seconds] - gaps[0, firsts] - gaps[0, seconds], kind="stable")
    ends = {node: ([node], demand[node]) for node in range(1, len(points))}
    for first, second in zip(firsts[order].tolist(), seconds[order].tolist(), strict=True):
        if first in ends and second in ends and ends[first] is not ends[second]:
            (head, head_load), (tail, tail_load) = ends[first], ends[second]
            if head_load + tail_load <= capacity:
                route = (head if head[-1] == first else head[::-1]) + (tail if tail[0] == second else tail[::-1])
                del ends[first], ends[second]
                ends[route[0]] = ends[route[-1]] = (route, head_load + tail_load)
    return [route for node, (route, _) in ends.items() if node == route[0]]
