"""A spreadsheet with a row for each stop."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs import sheets
from lit_rl_envs.reading import NOTES, refuse_repeats
from lit_rl_envs.routing.maps import Map, check_kind

COLUMNS = {
    "lat": "lat|latitude",
    "lon": "lon|lng|long|longitude",
    "x": "x|x ?coord(inate)?|easting",
    "y": "y|y ?coord(inate)?|northing",
    "demand": "demand|quantity|qty|load|weight|volume|pallets|parcels",
    "capacity": "(vehicle |truck )?capacity",
    "depot": "(is )?depot|type",
}
"""The headers that each column may have, in lower case and without a unit in brackets."""
NAMES = ("name", "stop", "customer", "location", "place", "site", "label", "city", "address", "id", "node", "no", "nr")
"""The headers that name a stop. The earliest of these is used."""
_HARMLESS = (*NAMES, *NOTES, "", "#", "index", "street", "zip", "postcode", "postal code", "country", "phone", "email")
_YES, _NO = ("1", "x", "y", "yes", "true", "depot"), ("", "0", "n", "no", "false", "customer", "client", "stop")
MOST_DECIMALS = 6


class Format(NamedTuple):
    """The fields are documented as keywords of `CVRP`."""

    ignore_columns: Sequence[str] = ()
    decimal: str | None = None
    vehicle_capacity: float | None = None


def plain(header: str) -> str:
    return " ".join(re.sub(r"[(\[].*[)\]]|[_.\-°]", " ", header.lower()).split())


def header_line(sheet: sheets.Sheet) -> int | None:
    """The line of the header, if the sheet lists stops."""
    for line, row in islice(sheet.rows.items(), 10):
        # Below the first row, "Depot" is a stop's name.
        kinds = {_kind(header) for header in row} - (set() if line == min(sheet.rows) else {"depot"})
        if kinds & {"lat", "lon", "demand"} or (
            (kinds >= {"x", "y"} or "depot" in kinds) and not _names_rows(sheet, line)
        ):
            return line
    return None


def _names_rows(sheet: sheets.Sheet, line: int) -> bool:
    """Whether a header has the stops of a matrix, such as X, Y and Depot, and so only numbers below each."""
    body = [row for number, row in sheet.rows.items() if number > line]
    is_square = len(sheet.rows[line]) in (len(body), len(body) + 1) and len(body) > 2
    cells = (cell for row in body[:5] for cell in row[-len(body) :])
    is_numeric = all(sheets.is_number(cell) or cell.lower() in sheets.MISSING for cell in cells)
    return (
        is_square
        and is_numeric
        and all(row[at - len(body)] in ("0", "0.0", "0,0", "", "-") for at, row in enumerate(body))
    )


def parse(sheet: sheets.Sheet, line: int, name: str, kind: str, form: Format) -> Map:
    """The instance of `kind` under the header in `line`. It has no points if the sheet has no coordinates."""
    columns = _columns(sheet, line, form)
    check_kind("CVRP" if columns.keys() & {"demand", "capacity"} else "TSP", kind)
    names = [[cell or f"line {at}" for at, cell in columns[key].items()] for key in NAMES if key in columns]
    found = Map(name, names=names[0] if names else [], aliases=names[1:])
    sheets.check_names(found.names)
    plain_numbers = [columns[key] for key in ("x", "y", "demand", "capacity") if key in columns]
    # Degrees cannot have thousands, so they show the mark even where they have three decimals.
    degrees = [(at, cell + "0") for key in ("lat", "lon") for at, cell in columns.get(key, {}).items()]
    cells = [*(pair for each in plain_numbers for pair in each.items()), *degrees]
    decimal = form.decimal or sheets.decimal_mark(cells, sheet.separator)
    given = [key for key in ("lat", "lon", "x", "y") if key in columns]
    if given == ["lat", "lon"]:
        found.metric = "GREAT_CIRCLE"
        found.points = np.array([[_degrees(at, cell, key) for at, cell in columns[key].items()] for key in given]).T
    elif given == ["x", "y"]:
        found.points = np.array([[_needed(at, cell, decimal) for at, cell in columns[key].items()] for key in given]).T
    elif given:
        raise InputError(f"the file has the columns {', '.join(given)}. It needs either lat and lon, or x and y.")
    demands = {at: sheets.number(at, cell, decimal) for at, cell in columns.get("demand", {}).items()}
    found.depot = _depot(columns, found.names, [*demands.values()])
    if kind == "CVRP":
        capacities = {sheets.number(at, cell, decimal) for at, cell in columns.get("capacity", {}).items() if cell}
        _set_loads(found, demands, capacities or ({form.vehicle_capacity} if form.vehicle_capacity else set()))
    return found


def _kind(header: str) -> str | None:
    return next((key for key, pattern in COLUMNS.items() if re.fullmatch(pattern, plain(header))), None)


def _columns(sheet: sheets.Sheet, line: int, form: Format) -> dict[str, dict[int, str]]:
    """The cells of each column that is used, by their lines."""
    ignored = {plain(header) for header in form.ignore_columns}
    headers = {at: header for at, header in enumerate(sheet.rows[line]) if plain(header) not in ignored}
    kinds = {at: key for at, header in headers.items() if (key := _kind(header))}
    refuse_repeats(kinds.values(), "a column for")
    # "Customer name" and "Stop ID" are names too.
    others = {at: re.sub(rf"^(?:{'|'.join(NAMES)}) (?=\w)", "", plain(headers[at])) for at in headers.keys() - kinds}
    for at, header in sorted(others.items()):
        if header not in _HARMLESS and plain(headers[at]) not in _HARMLESS:
            raise InputError(
                f"the column {headers[at][:60]!r} is not known, and may be a constraint that routes would not keep. "
                "Name it in `ignore_columns` to go without it."
            )
    loads = [headers[at] for at, key in kinds.items() if key in ("demand", "capacity")]
    if len({unit.strip().lower() for header in loads for unit in re.findall(r"[(\[](.*)[)\]]", header)}) > 1:
        raise InputError(f"{loads[0]!r} and {loads[1]!r} have different units. Give both in one.")
    kinds |= {at: header for at, header in sorted(others.items(), reverse=True) if header in NAMES}
    body = {number: row for number, row in sheet.rows.items() if number > line and row != sheet.rows[line]}
    return {key: {number: row[at] for number, row in body.items()} for at, key in kinds.items()}


def _needed(line: int, cell: str, decimal: str) -> float:
    if math.isnan(value := sheets.number(line, cell, decimal)):
        raise InputError(f"line {line}: a coordinate is missing.")
    return value


def _degrees(line: int, cell: str, key: str) -> float:
    sides, most = ("NS", 90) if key == "lat" else ("EW", 180)
    bare = cell.upper().strip(f"{sides}° ").replace(",", ".")
    value = sheets.number(line, bare, ".") if sheets.is_number(bare) else math.nan
    if not abs(value) <= most:
        raise InputError(f"line {line}: {key} must be decimal degrees from -{most} to {most}, not {cell[:60]!r}.")
    return -abs(value) if sides[1] in cell.upper() else value


def _depot(columns: dict[str, dict[int, str]], names: list[str], demands: list[float]) -> int:
    """The row that is marked as the depot, or named so, or that alone has no demand. Otherwise the first."""
    for line, cell in columns.get("depot", {}).items():
        if cell.lower() not in (*_YES, *_NO):
            raise InputError(f"line {line}: {cell[:60]!r} does not say whether the stop is the depot. Write yes or no.")
    marked = [row for row, cell in enumerate(columns.get("depot", {}).values()) if cell.lower() in _YES]
    if len(marked := marked or [row for row, name in enumerate(names) if name.lower() == "depot"]) > 1:
        raise InputError(f"{len(marked)} stops are depots, but routes can start from only one.")
    empty = [row for row, demand in enumerate(demands) if not demand > 0]
    if not marked and len(empty) > 1 and empty[0]:
        raise InputError("several stops have no demand. Put the depot first, or mark it in a column `depot`.")
    return [*marked, *empty, 0][0]


def _set_loads(found: Map, demands: dict[int, float], capacities: set[float]) -> None:
    """Turn the loads into whole numbers, of a smaller unit if need be."""
    if len(capacities) != 1 or not min(capacities) > 0 or not demands:
        raise InputError(
            f"routes need a column `demand` and one capacity above 0, not {sorted(capacities) or 'none'}. Give it in a "
            "column `capacity`, or as `--data.env_kwargs.vehicle_capacity`."
        )
    loads = [*capacities]
    for row, (line, demand) in enumerate(demands.items()):
        if demand < 0 or (math.isnan(demand) and row != found.depot):
            raise InputError(f"line {line}: the demand is missing or negative.")
        loads.append(0.0 if math.isnan(demand) else demand)
    exact = [round(Decimal(load), MOST_DECIMALS).normalize() for load in loads]
    places = max(0, *(-int(each.as_tuple().exponent) for each in exact))
    found.capacity, *found.demand = (int(each.scaleb(places)) for each in exact)
    found.load_unit = 10.0**-places if places else 1
