"""CSV time series of load, PV and prices, as whole days of hourly values."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lit_rl_datamodules import InputError
from lit_rl_envs.energy import cells
from lit_rl_envs.energy.grid import HOURS
from lit_rl_envs.reading import Floats, located, text_of

type Days = dict[np.datetime64, Floats]
"""The 24 values of each date."""

NAMES = {"load": r"(?<!net.)(?<!net)(load|demand|consumption)", "pv": "pv|solar|photovolt", "price": "price|tariff"}
_POWER = r"(?:[kmg]wh?|(?<![a-z])wh?|(?:kilo)?watts?)(?![a-z])"
_DATE_AND_VALUE = rf"(?:{cells.DATE}).*[;,\t|]\W*\d|\d\W*[;,\t|]\W*(?:{cells.DATE})"
_UNIT = r"(?i)\W*(|[kmg]?wh?|\w*/[kmg]?wh|units?)\W*"
_TOTAL = r"(?i)(totals?|sum|average|mean)\b"
_MINUTES = 60 * HOURS


@dataclass
class Format:
    """The fields are documented as keywords of `EnergyDispatch`."""

    scales: Mapping[str, float | None]
    price_floor: float | None
    columns: Mapping[str, str]
    readings: str | None
    stamps: str
    timezone: str | None
    day_first: bool | None
    decimal: str | None


def read(sources: Sequence[tuple[Path, str | None]], form: Format) -> dict[str, Days]:
    """The series in files, each of which may be known to hold just one. Days that are not whole are named."""
    found: dict[str, Days] = {}
    clocks: dict[Path, set[Any] | None] = {}
    for path, only in sources:
        with located(path):
            table, separator = _table(text_of(path))
            when, clocks[path] = _clock(table, form)
            columns = _columns(table, only, form)
            decimal = form.decimal or cells.decimal_mark(pd.concat([table[c] for c in columns.values()]), separator)
            for name, column in columns.items():
                values = cells.numbers(table[column], decimal)
                days = _days(when, values, name, column, form, path)
                if twice := days.keys() & found.setdefault(name, {}).keys():
                    raise InputError(f"an earlier file also has the {name} of {min(twice)}.")
                found[name] |= days
    for first, second in pairwise(clocks):
        if not form.timezone and clocks[first] != clocks[second]:
            raise InputError(f"{first} and {second} have different UTC offsets. Set `timezone` to that of your site.")
    return found


def common_dates(series: Mapping[str, Days]) -> list[np.datetime64]:
    """The dates that every series has."""
    dates = sorted(set.intersection(*map(set, series.values())))
    if not dates:
        spans = ", ".join(f"{name} from {min(days)} to {max(days)}" for name, days in series.items())
        raise InputError(f"The series have no whole day in common: {spans}.")
    if partial := sorted(set.union(*map(set, series.values())).difference(dates)):
        _left_out("Not every series has", [str(date) for date in partial])
    return dates


def _table(text: str) -> tuple[pd.DataFrame, str]:
    """The rows from the first with a date on, under the row before them, and their separator."""
    head = text[:20_000].splitlines()
    start = next((n for n, line in enumerate(head) if re.search(_DATE_AND_VALUE, line)), None)
    if start is None:
        raise InputError("no row has a date and then a value, separated by a comma, semicolon, tab or bar.")
    unquoted = re.sub('"[^"]*"', "", head[start])
    separator = next((mark for mark in "\t;|" if mark in unquoted), ",")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = {reader.line_num: [*map(str.strip, row)] for row in reader if "".join(row).strip()}  # noqa: B035
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}.") from None
    dated = (line for line, row in rows.items() if any(re.match(cells.DATE, cell) for cell in row) and any(row[1:]))
    first = next(dated, start + 1)
    before: list[list[str]] = [[], [], *(row for line, row in rows.items() if line < first and any(row[1:]))]
    above, named = before[-2:]
    has_units = all(re.fullmatch(_UNIT, cell) for cell in named[1:]) and any(above)
    header = [" ".join(pair).strip() for pair in zip_longest(above, named, fillvalue="")] if has_units else named
    body = {line: row for line, row in rows.items() if line >= first and row != named and not re.match(_TOTAL, row[0])}
    if header and (line := next((line for line, row in body.items() if any(row[len(header) :])), None)):
        raise InputError(f"line {line} has more values than the header has names.")
    table = pd.DataFrame.from_dict(body, orient="index").fillna("").astype(str)
    names = [name or f"column {place + 1}" for place, name in enumerate([*header, *[""] * table.shape[1]])]
    if len(set(names)) < len(names):
        raise InputError("two columns have the same name.")
    table.columns = pd.Index(names[: table.shape[1]])
    return table.loc[:, (table != "").any()], separator


def _clock(table: pd.DataFrame, form: Format) -> tuple[pd.Series[pd.Timestamp], set[Any] | None]:
    """Take the columns of time out of `table`. Return local times within each reading, and the offsets that occur."""
    dated, timed = ([c for c in table if re.match(kind, table[c].iloc[0])] for kind in (cells.DATE, r"\d\d?:\d\d"))
    if not dated:
        raise InputError(f"line {table.index[0]} has no column that starts with a date.")
    whole = [column for column in dated if table[column].str.contains(":").any()]
    column = _time_column([*map(str, whole or timed or dated)], form)
    texts = table[dated[0]] + " " + table[column] if column in timed else table[column]
    for other in dated + timed:
        del table[other]
    when, offsets = cells.times(texts, form.day_first)
    if offsets is None and re.search(r"(?i)(utc|gmt)(?! ?[+-])", column):
        offsets = when - when
    if form.stamps != "end" and (late := texts.str.contains(r"[ T]24:00")).any():
        raise InputError(f"line {late.idxmax()} has 24:00, so times mark the readings' ends. Set `stamps` to 'end'.")
    if offsets is not None and form.timezone:
        when = (when - offsets).dt.tz_localize("UTC").dt.tz_convert(form.timezone).dt.tz_localize(None)
    when = when.dt.round("min") - pd.Timedelta(minutes=int(form.stamps == "end"))
    return when, None if offsets is None else set(offsets)


def _time_column(names: list[str], form: Format) -> str:
    wanted = "end|to$" if form.stamps == "end" else "start|begin|from"
    pattern = rf"^{re.escape(form.columns['time'])}$" if "time" in form.columns else wanted
    chosen = names if len(names) == 1 else [name for name in names if re.search(pattern, name, re.IGNORECASE)]
    if len(chosen) != 1:
        raise InputError(f"{names} all hold times. Name the one to use as `time` in `columns`.")
    return chosen[0]


def _columns(table: pd.DataFrame, only: str | None, form: Format) -> dict[str, str]:
    headers = [str(column) for column in table]
    found: dict[str, str] = {}
    for name in [only] if only else NAMES:
        pattern = rf"^{re.escape(form.columns[name])}$" if name in form.columns else NAMES[name]
        matches = [header for header in headers if re.search(pattern, header, re.IGNORECASE)]
        if only and not matches and name not in form.columns and len(headers) == 1:
            matches = headers
        if len(matches) > 1 or set(matches) & set(found.values()):
            raise InputError(f"{matches} may hold the {name}, or something else. Name its column in `columns`.")
        found |= dict.fromkeys([name], matches[0]) if matches else {}
    if not found:
        raise InputError(f"none of {headers} is named as the {only or 'load, pv or price'}. Name it in `columns`.")
    return found


def _days(when: Any, values: Any, name: str, column: str, form: Format, path: Path) -> Days:
    scale, (*_, unit) = form.scales[name], ["kw", *re.findall(_POWER, column.lower())]
    if scale is None and not unit.startswith("k"):
        raise InputError(f"{column!r} is not in kW or kWh. Set `{name}_scale`.")
    sums = name != "price" and (form.readings == "energy" if form.readings else unit.endswith("wh"))
    days, faults = {}, []
    for date, minutes, readings in _by_date(when, values * (1.0 if scale is None else scale)):
        if fault := _fault(minutes):
            faults.append(f"{date} ({fault})")
        else:
            hourly = readings.reshape(HOURS, -1).sum(1) / (1 if sums else len(readings) // HOURS)
            floored = name == "price" and form.price_floor is not None
            days[date] = hourly.clip(form.price_floor) if floored else hourly
    if not days:
        raise InputError(f"{column!r} has no whole day of hourly or finer readings: {', '.join(faults[:3])}.")
    absent = np.setdiff1d(np.arange(min(days), max(days)), when[values.notna()].to_numpy("datetime64[D]"))
    if faults := faults + [f"{date} (absent)" for date in absent if not str(date).endswith("02-29")]:
        _left_out(f"{path}: {column!r} has gaps, repeated hours or clock changes on", faults)
    return days


def _by_date(when: Any, values: Any) -> Iterator[tuple[np.datetime64, Any, Floats]]:
    """Each date's minutes and readings in order. A row that only repeats another is dropped."""
    rows = pd.DataFrame({"when": when, "value": values}).dropna().drop_duplicates().sort_values("when")
    minutes = rows["when"].to_numpy("datetime64[m]")
    dates, starts = np.unique(minutes.astype("datetime64[D]"), return_index=True)
    parts = np.split(minutes.astype(np.int64) % _MINUTES, starts[1:]), np.split(rows["value"].to_numpy(), starts[1:])
    return zip(dates, *parts, strict=False)


def _fault(minutes: Any) -> str | None:
    """Why a day's readings do not fill its hours evenly."""
    steps = np.diff(minutes)
    if (steps == 0).any():
        return "{:02}:{:02} comes twice".format(*divmod(int(minutes[steps.argmin()]), 60))
    counts = np.bincount(minutes // 60, minlength=HOURS)
    if counts.min() < counts.max():
        return f"readings are missing in hour {counts.argmin()}"
    return None if (steps == _MINUTES / len(minutes)).all() else "readings are unevenly spaced"


def _left_out(cause: str, days: Sequence[str]) -> None:
    more = f" and {len(days) - 10} more" if len(days) > 10 else ""
    warnings.warn(f"{cause} {', '.join(days[:10])}{more}. These days are left out.", stacklevel=2)
