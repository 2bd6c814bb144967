"""How long a search for a better solution may go on."""

import math
import time
from collections.abc import Iterator


class Effort:
    """A limit on seconds, which count from now, and one on iterations. Iterating gives the share that is spent.

    With no limit on seconds, a search that draws only from its generator is repeatable.
    """

    def __init__(self, seconds: float = math.inf, iterations: float = math.inf) -> None:
        self.iterations, self._seconds, self._deadline = iterations, seconds, time.perf_counter() + seconds

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.perf_counter())

    def share(self, part: float) -> Effort:
        """A part of the iterations, and of the time that is left."""
        return Effort(part * self.seconds_left, part * self.iterations)

    def at_most(self, iterations: float) -> Effort:
        """For a problem so small that more iterations would find nothing."""
        return Effort(self.seconds_left, min(self.iterations, iterations))

    def __iter__(self) -> Iterator[float]:
        count = 0
        while count < self.iterations and (left := self.seconds_left):
            yield max(count / self.iterations, 0.0 if math.isinf(left) else 1 - left / self._seconds)
            count += 1
