"""A spreadsheet of distances: a square table, or a row for each pair of stops."""

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs import matrices, sheets
from lit_rl_envs.plane import MAX_NODES
from lit_rl_envs.reading import Floats, refuse_repeats
from lit_rl_envs.routing.maps import Map
from lit_rl_envs.routing.stops import plain

_FROM, _TO = ("from", "origin", "source"), ("to", "destination", "target")


def parse(sheet: sheets.Sheet, name: str, decimal: str | None) -> Map:
    """A distance that is given one way only holds for both."""
    header = [*map(plain, next(iter(sheet.rows.values())))]
    is_list = len(header) == 3 and header[0] in _FROM and header[1] in _TO
    try:
        names, matrix = (_from_pairs if is_list else matrices.square)(sheet, decimal)
    except matrices.NotSquare as error:
        raise InputError(f"{error} Stops need a header with lat and lon, or with x and y.") from None
    np.fill_diagonal(matrix, 0)
    # A triangle may also be filled up with zeros.
    for triangle in (np.tri(len(matrix), k=-1, dtype=bool), np.tri(len(matrix), k=-1, dtype=bool).T):
        if len(matrix) > 2 and not matrix[triangle].any():
            matrix[triangle] = np.nan
    matrix = np.where(np.isnan(matrix), matrix.T, matrix)
    found = Map(name, matrix=matrix, names=names)
    if len(missing := np.argwhere(np.isnan(matrix))):
        raise InputError("the distance from {!r} to {!r} is missing.".format(*map(found.label, missing[0].tolist())))
    return found


def _from_pairs(sheet: sheets.Sheet, decimal: str | None) -> tuple[list[str], Floats]:
    rows = dict([*sheet.rows.items()][1:])
    names = [*dict.fromkeys(name for row in rows.values() for name in row[:2])]
    if len(names) > MAX_NODES:
        raise InputError(f"there are {len(names):,} nodes. From 2 to {MAX_NODES:,} can be solved.")
    refuse_repeats((f"{row[0]} to {row[1]}" for row in rows.values()), "the way from")
    place, matrix = {name: at for at, name in enumerate(names)}, np.full((len(names), len(names)), np.nan)
    starts, ends = ([place[row[side]] for row in rows.values()] for side in (0, 1))
    matrix[starts, ends] = np.ravel(sheets.numbers({n: row[2:] for n, row in rows.items()}, sheet.separator, decimal))
    return names, matrix
