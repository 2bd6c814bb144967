"""A spreadsheet of distances: a square table, or a row for each pair of stops."""

import math

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs import matrices, sheets
from lit_rl_envs.plane import MAX_NODES
from lit_rl_envs.reading import Floats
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
    sheets.check_names(names)
    # Some write a huge number there. Different ones show that a row or a column is missing, or has something else.
    if len(set(np.nan_to_num(matrix.diagonal()))) > 1 and not is_list:
        raise InputError("the table's diagonal must be 0 or empty. Give it all its rows and columns, with names.")
    np.fill_diagonal(matrix, 0)
    # A triangle may also be filled up with zeros.
    for triangle in (np.tri(len(matrix), k=-1, dtype=bool), np.tri(len(matrix), k=-1, dtype=bool).T):
        if len(matrix) > 2 and not matrix[triangle].any():
            matrix[triangle] = np.nan
    # In a table whose ways differ by direction, a gap is a mistake.
    if is_list or not (np.abs(matrix - matrix.T) > 0).any():
        matrix = np.where(np.isnan(matrix), matrix.T, matrix)
    found = Map(name, matrix=matrix, names=names)
    if len(missing := np.argwhere(np.isnan(matrix))):
        raise InputError("the distance from {!r} to {!r} is missing.".format(*map(found.label, missing[0].tolist())))
    return found


def _from_pairs(sheet: sheets.Sheet, decimal: str | None) -> tuple[list[str], Floats]:
    del (rows := sheet.rows)[min(rows)]
    names = [*dict.fromkeys(name for row in rows.values() for name in row[:2])]
    if len(names) > MAX_NODES:
        raise InputError(f"there are {len(names):,} nodes. From 2 to {MAX_NODES:,} can be solved.")
    mark = decimal or sheets.decimal_mark(((line, row[2]) for line, row in rows.items()), sheet.separator)
    place, matrix = {name: at for at, name in enumerate(names)}, np.full((len(names), len(names)), np.nan)
    for line, (start, end, cell) in rows.items():
        if not math.isnan(matrix[place[start], place[end]]):
            raise InputError(f"line {line}: the way from {start[:60]!r} to {end[:60]!r} comes twice.")
        matrix[place[start], place[end]] = sheets.number(line, cell, mark)
    return names, matrix
