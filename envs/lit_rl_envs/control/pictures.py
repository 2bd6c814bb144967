"""Pictures made of thick lines."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DARK, ORANGE = (45, 55, 72), (221, 107, 32)


class Line(NamedTuple):
    """Points are complex numbers, with 0 in the picture's middle and the imaginary axis upwards."""

    start: complex
    end: complex
    radius: float
    colour: tuple[int, int, int]


def draw(lines: list[Line], pixels_per_unit: float, height: int, width: int) -> NDArray[np.uint8]:
    """[height, width, 3] Later lines cover earlier ones."""
    rows, columns = np.ogrid[:height, :width]
    points = (columns - width / 2 + 1j * (height / 2 - rows)) / pixels_per_unit
    picture = np.full((height, width, 3), 255, np.uint8)
    for start, end, radius, colour in lines:
        along = ((points - start) / (end - start)).real.clip(0, 1)
        picture[abs(points - start - along * (end - start)) <= radius] = colour
    return picture
