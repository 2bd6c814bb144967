"""A square table in a sheet, with a row and a column for each node."""

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs import sheets
from lit_rl_envs.reading import Floats, refuse_repeats


class NotSquare(InputError):
    """The sheet has another kind of table."""


def square(sheet: sheets.Sheet, decimal: str | None) -> tuple[list[str], Floats]:
    """The names and the matrix. Names may be above the columns, before the rows, both or neither."""
    rows = [*sheet.rows.values()]
    height, width, both = len(rows), len(rows[0]), _has_both_names(rows)
    has_header, has_labels = both or height == width + 1, both or width == height + 1
    above = rows[0][has_labels:] if has_header else []
    body = dict([*sheet.rows.items()][has_header:])
    before = [row[0] for row in body.values()] if has_labels else []
    if len(body) != width - has_labels:
        raise NotSquare(f"the table has {height} rows and {width} columns, so it is no square matrix.")
    names = before or above
    refuse_repeats((name.lower() for name in names), "the node")
    matrix = np.array(sheets.numbers({n: row[has_labels:] for n, row in body.items()}, sheet.separator, decimal))
    if both:
        column = {name.lower(): at for at, name in enumerate(above)}
        if strays := [name for name in before if name.lower() not in column]:
            raise InputError(f"the node {strays[0][:60]!r} has a row, but no column.")
        matrix = matrix[:, [column[name.lower()] for name in before]]
    return names, matrix


def _has_both_names(rows: list[list[str]]) -> bool:
    """Without names, a table begins with its first node's own entry, which is written like that of the next."""
    if len(rows) != len(rows[0]) or sheets.is_number(rows[0][0]):
        return False
    counts = rows[0][1:] in ([*map(str, range(first, first + len(rows) - 1))] for first in (0, 1))
    has_text = not all(sheets.is_number(cell) or cell.lower() in sheets.MISSING for cell in rows[0][1:])
    if rows[0][0] != rows[1][1] or counts or has_text:
        return True
    above = rows[0][1:]
    if not rows[0][0] and above == [row[0] for row in rows[1:]] and len({*filter(str.isdecimal, above)}) == len(above):
        raise InputError("the first row may have values or ids. Write 0 on the diagonal, or `id` in the corner.")
    return False
