"""Iterated 3-opt for one tour, with neighbour lists (Johnson and McGeoch 1997, sections 3.3 and 6.4)."""

from collections import deque
from collections.abc import Iterable, Sequence
from random import Random
from typing import Any

import numpy as np

from lit_rl_datamodules import Effort
from lit_rl_envs.reading import Floats

NEAREST, BY_TREE = 5, 5
"""A city's neighbours are its nearest, and those that come closest to being joined to it in a minimum spanning tree."""
KICK_WALK = 25
"""A kick cuts the tour at cities that are up to so many neighbours apart."""
SLACK = 0.3
"""At first, a kick may be kept though it lengthens the tour by this share of a mean edge. That falls to 0."""


def improve(distances: Floats, order: Sequence[int], effort: Effort, rng: Random) -> list[int]:
    """A tour that is no longer than `order`, by [N, N] distances."""
    effort = effort.at_most(10 * len(order) ** 2)
    if np.array_equal(distances, distances.T):
        return Tour(distances, order, is_directed=False).search(effort, rng)
    # Few moves keep each part's direction. Roads are nearly as long both ways, so their means give a good start.
    even = Tour((distances + distances.T) / 2, order, is_directed=False).search(effort.share(0.4), rng)
    start = min(order, even, even[::-1], key=lambda each: distances[each, np.roll(each, -1)].sum())
    return Tour(distances, start, is_directed=True).search(Effort(effort.seconds_left, 0.6 * effort.iterations), rng)


class Tour:
    """Cities in an array, with each one's place in it. Moves of a directed tour reverse no part of it."""

    def __init__(self, distances: Floats, order: Sequence[int], is_directed: bool) -> None:
        self._places = np.arange(len(order))
        self._order, self._place = np.array(order), np.argsort(order)
        # Python reads single numbers from a memoryview several times as fast as from an array.
        self._way: list[Any] = [row.data for row in np.ascontiguousarray(distances)]
        self._near, self._is_directed = _neighbours(distances), is_directed
        self._length = float(distances[self._order, np.roll(self._order, -1)].sum())
        self._tolerance = 1e-12 * self._length

    def search(self, effort: Effort, rng: Random) -> list[int]:
        """Descend to a local optimum. Then each iteration kicks the tour, and descends again."""
        self._descend(self._order.tolist(), effort)
        best = kept = self._length, self._order.copy()
        for spent in effort if len(self._order) > 4 else ():
            self._descend(self._kick(rng), effort)
            if self._length < kept[0] + SLACK * (1 - spent) * rng.random() * kept[0] / len(self._order):
                kept = self._length, self._order.copy()
                best = kept if kept[0] < best[0] else best
            else:
                self._length = kept[0]
                self._join(kept[1])
        cities: list[int] = best[1].tolist()
        return cities

    def _join(self, *parts: Any) -> None:
        self._order[:] = np.concatenate(parts)
        self._place[self._order] = self._places

    def _kick(self, rng: Random) -> list[int]:
        """Make a double bridge among cities that are near each other, and return those whose edges have changed."""
        order, cuts, city = self._order, set[int](), rng.randrange(len(self._order))
        while len(cuts) < 4:
            for _ in range(rng.randint(1, KICK_WALK)):
                city = rng.choice(self._near[city])
            cuts.add(int(self._place[city]))
        a, b, c, d = sorted(cuts)
        ends = [(int(order[cut - 1]), int(order[cut])) for cut in (a, b, c, d)]
        for index, (before, after) in enumerate(ends):
            self._length += self._way[before][ends[index - 2][1]] - self._way[before][after]
        self._join(order[:a], order[c:d], order[b:c], order[a:b], order[d:])
        return [city for pair in ends for city in pair]

    def _descend(self, cities: Iterable[int], effort: Effort) -> None:
        """Look for moves at these cities, and again at each whose edges a move has changed."""
        queue = deque(waiting := dict.fromkeys(cities))
        while queue:
            del waiting[city := queue.popleft()]
            if changed := self._move(city, 1) or (not self._is_directed and self._move(city, -1)):
                if not effort.seconds_left:
                    return
                queue.extend(fresh := dict.fromkeys(each for each in changed if each not in waiting))
                waiting |= fresh

    def _move(self, t2: int, sign: int) -> tuple[int, ...]:
        """Make the first move that pays and that begins by cutting the edge after `t2`, in the direction of `sign`.

        It swaps the edges t1-t2, t3-t4 and t5-t6 for t2-t3, t4-t5 and t6-t1. The cut tour is a path from t1 to t2, on
        which t3 and t5 have the places r3 and r5. It returns those cities, or none.
        """
        order: Any = self._order.data
        place: Any = self._place.data
        way, near, count, least = self._way, self._near, len(order), self._tolerance
        origin = (place[t2] + sign) % count
        t1, from_t2 = order[origin], way[t2]
        for t3 in near[t2]:
            if (first_gain := from_t2[t1] - from_t2[t3]) <= 0:
                break
            r3 = sign * (place[t3] - origin) % count
            for turn in (-1,) if self._is_directed else (1, -1):
                t4 = order[(place[t3] + sign * turn) % count]
                from_t4 = way[t4]
                cut = first_gain + from_t4[t3]
                if turn == 1 and (gain := cut - from_t4[t1]) > least:
                    self._rejoin(gain, origin, sign, (0, r3), (count - 1, r3 + 1))
                    return t1, t2, t3, t4
                for t5 in near[t4]:
                    if (second_gain := cut - from_t4[t5]) <= 0:
                        break
                    r5 = sign * (place[t5] - origin) % count
                    # These are the sides of t5 on which a cut leaves one path.
                    if turn == 1:
                        sides: tuple[int, ...] = (1,) if r5 < r3 else (-1,) if r5 > r3 + 1 else ()
                    else:
                        sides = () if r5 <= r3 else (-1,) if self._is_directed or t5 == t2 else (-1, 1)
                    for side in sides:
                        t6 = order[(place[t5] + sign * side) % count]
                        if (gain := second_gain + way[t6][t5] - way[t6][t1]) > least:
                            self._rejoin(gain, origin, sign, *_parts(turn, side, r3, r5, count - 1))
                            return t1, t2, t3, t4, t5, t6
        return ()

    def _rejoin(self, gain: float, origin: int, sign: int, *parts: tuple[int, int]) -> None:
        """Put the path together from parts, each given by the places of its first and its last city."""
        order, cut = self._order, origin + (sign < 0)
        path = np.concatenate([order[cut:], order[:cut]])[::sign]
        self._join(*(path[a : b + 1] if a <= b else path[b : a + 1][::-1] for a, b in parts))
        self._length -= gain


def _parts(turn: int, side: int, r3: int, r5: int, last: int) -> tuple[tuple[int, int], ...]:
    """The three parts of the path after a move. Only the last form has none that is reversed."""
    if turn == 1 and side == 1:
        return (0, r5), (r3 + 1, last), (r3, r5 + 1)
    if turn == 1:
        return (0, r3), (last, r5), (r3 + 1, r5 - 1)
    if side == 1:
        return (0, r3 - 1), (r5, r3), (last, r5 + 1)
    return (0, r3 - 1), (r5, last), (r3, r5 - 1)


def _neighbours(distances: Floats) -> list[list[int]]:
    """For each city, the nearest first. The tree's (Helsgaun 2000, section 4.1) also reach from cluster to cluster."""
    found = []
    for city, (ways, longest) in enumerate(zip(distances, _longest_on_tree(distances), strict=True)):
        own = np.where(np.arange(len(ways)) == city, np.inf, ways)
        chosen = {*np.argsort(own, kind="stable")[:NEAREST], *np.argsort(own - 0.99 * longest, kind="stable")[:BY_TREE]}
        found.append(sorted(map(int, chosen - {city}), key=lambda other: (ways[other], other)))
    return found


def _longest_on_tree(distances: Floats) -> Any:
    """[N, N] The longest edge on the way between two cities in the minimum spanning tree, which Prim's method grows."""
    longest, reach = np.zeros(distances.shape, np.float32), np.full(len(distances), np.inf)
    parent, outside, city = np.zeros(len(distances), int), np.ones(len(distances), bool), 0
    for _ in range(len(distances) - 1):
        outside[city] = False
        closer = outside & (distances[city] < reach)
        reach[closer], parent[closer], reach[city] = distances[city, closer], city, np.inf
        city = int(reach.argmin())
        longest[city] = longest[:, city] = np.maximum(longest[parent[city]], reach[city]) * ~outside
    return longest
