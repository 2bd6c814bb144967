"""An instance of a routing problem, in its file's units."""

from dataclasses import dataclass, field

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import Floats
from lit_rl_envs.routing.metrics import degrees


@dataclass
class Map:
    """An instance in its file's units. Nodes count from 0 in the order of their numbers."""

    name: str
    points: Floats
    metric: str = "EXACT"
    demand: list[int] = field(default_factory=list)
    capacity: int = 0
    depot: int = 0

    def flat(self) -> Floats:
        """[N, 2] The points in a plane. Places on the globe keep their distance and bearing from their middle."""
        if self.metric != "GEO":
            return self.points
        latitude, longitude = np.radians(degrees(self.points)).T
        places = np.stack(
            [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
        )
        x, y, z = places.mean(1)
        middle, turn = np.arctan2(z, np.hypot(x, y)), longitude - np.arctan2(y, x)
        east = np.cos(latitude) * np.sin(turn)
        north = np.cos(middle) * np.sin(latitude) - np.sin(middle) * np.cos(latitude) * np.cos(turn)
        up = np.sin(middle) * np.sin(latitude) + np.cos(middle) * np.cos(latitude) * np.cos(turn)
        arc, bearing = np.arctan2(np.hypot(east, north), up), np.arctan2(north, east)
        return np.stack([arc * np.cos(bearing), arc * np.sin(bearing)], 1)


def check_kind(found: str, wanted: str) -> None:
    if found != wanted:
        raise InputError(f"this is a {found} instance, but the checkpoint solves {wanted}.")
