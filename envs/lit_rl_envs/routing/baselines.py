"""Classical construction heuristics, on matrices of distances that are the same both ways."""

import numpy as np
import torch
from torch import Tensor

from lit_rl_envs.plane import distance, marks, pick
from lit_rl_envs.reading import Floats


def gaps_between(points: Tensor) -> Tensor:
    """[B, N, N] from [B, N, 2]."""
    return distance(points.unsqueeze(1), points.unsqueeze(2))


def farthest_insertion(gaps: Tensor) -> Tensor:
    """[B, N] tours (Rosenkrantz et al. 1977). The city farthest from the tour joins it where that adds least."""
    count, rows = gaps.shape[1], torch.arange(len(gaps), device=gaps.device).unsqueeze(1)
    tour = gaps.amax(2).argmax(1, keepdim=True)
    to_tour = pick(gaps, tour[:, 0]).masked_fill(marks(tour[:, 0], count), -1)
    for size in range(1, count):
        city = to_tour.argmax(1)
        to_city = pick(gaps, city)
        near = to_city.gather(1, tour)
        after = (near + near.roll(-1, 1) - gaps[rows, tour, tour.roll(-1, 1)]).argmin(1, keepdim=True)
        places = torch.arange(size + 1, device=gaps.device)
        shifted = tour.gather(1, places - (places > after).long())
        tour = torch.where(places == after + 1, city.unsqueeze(1), shifted)
        to_tour = torch.minimum(to_tour, to_city).masked_fill(marks(city, count), -1)
    return tour


def savings_walks(points: Tensor, demand: Tensor, capacity: Tensor) -> Tensor:
    """The `savings` of each instance as a [B, 2 N] walk: each route and then the depot, padded with it."""
    walks = torch.zeros(len(points), 2 * points.shape[1], dtype=torch.int64)
    for row, walk in enumerate(walks):
        routes = savings(gaps_between(points[row, None].cpu())[0].numpy(), demand[row].tolist(), int(capacity[row]))
        nodes = [node for route in routes for node in (*route, 0)]
        walk[: len(nodes)] = torch.tensor(nodes)
    return walks.to(points.device)


def savings(gaps: Floats, demand: list[int], capacity: int) -> list[list[int]]:
    """Routes from node 0, joined end to end in the order of what that saves (Clarke and Wright 1964)."""
    firsts, seconds = (index + 1 for index in np.triu_indices(len(gaps) - 1, 1))
    order = np.argsort(gaps[firsts, seconds] - gaps[0, firsts] - gaps[0, seconds], kind="stable")
    ends = {node: ([node], demand[node]) for node in range(1, len(gaps))}
    for first, second in zip(firsts[order].data, seconds[order].data, strict=True):
        if first in ends and second in ends and ends[first] is not ends[second]:
            (head, head_load), (tail, tail_load) = ends[first], ends[second]
            if head_load + tail_load <= capacity:
                route = (head if head[-1] == first else head[::-1]) + (tail if tail[0] == second else tail[::-1])
                del ends[first], ends[second]
                ends[route[0]] = ends[route[-1]] = (route, head_load + tail_load)
    return [route for node, (route, _) in ends.items() if node == route[0]]
