"""CSV time series of load, PV and prices, as whole days of readings."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lit_rl_datamodules import InputError
from lit_rl_envs.energy import cells, columns, tables, units
from lit_rl_envs.energy.csv_format import Format
from lit_rl_envs.energy.grid import HOURS
from lit_rl_envs.reading import Floats, located, opened

type Days = dict[np.datetime64, Floats]
"""Each date's kW or prices: 24 of them, or a multiple where the file is finer than hourly."""
type Sources = Sequence[tuple[Path, str | None]]
"""Files, each of which may be known to hold just one series."""

STANDBY = 0.05
"""The kW that an inverter may draw on a day without sun."""
_MINUTES = 60 * HOURS


class Column(NamedTuple):
    path: Path
    name: str
    header: str
    rows: pd.DataFrame
    """`when`, `offset` and `value`, as the file has them."""


def references(given: Sequence[Column], form: Format, trained: Mapping[str, str]) -> dict[str, str]:
    """For each series, the header whose unit its scale belongs to: in `units`, in training, or else in these files."""
    found = {**trained, **form.units}
    for column in given:
        if (name := column.name) not in found:
            headers = [each.header for each in given if each.name == name]
            with located(column.path):
                found[name] = units.reference_among(name, headers, form.scales[name])
    return found


def read(given: Sequence[Column], form: Format, trained: Mapping[str, str] | None) -> dict[str, Days]:
    """The whole days of each series, with a warning about the others. `trained` has a loaded policy's `references`."""
    found: dict[str, Days] = {}
    wanted = references(given, form, trained or {})
    for column in given:
        name, header = column.name, column.header
        with located(column.path):
            if trained is not None:
                units.check_solvable(name, header, trained, form)
            factor = 0.0 if form.scales[name] == 0 else units.factor(name, header, wanted[name], form)
            days = _days(column, factor, units.is_energy(name, header, wanted, form), form)
            _check_sign(column, np.concatenate([*days.values()]))
            if twice := days.keys() & found.setdefault(name, {}).keys():
                raise InputError(f"an earlier file also has the {name} of {min(twice)}.")
            found[name] |= days
    return found


def columns_in(sources: Sources, form: Format) -> list[Column]:
    found = []
    clocks: dict[Path, set[Any] | None] = {}
    for path, only in sources:
        with opened(path) as text:
            texts, separator, title = tables.parse(text)
            times, clocks[path] = tables.take_times(texts, form)
            headers = columns.assign(texts, only, form)
            decimal = form.decimal or cells.decimal_mark(pd.concat([texts[h] for h in headers.values()]), separator)
            for name, header in headers.items():
                units.check_title(title, name, header, form)
                found.append(Column(path, name, header, times.assign(value=cells.numbers(texts[header], decimal))))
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


def _days(column: Column, factor: float, is_energy: bool, form: Format) -> Days:
    path, name, header, rows = column
    floor = form.price_floor if name == "price" and form.price_floor is not None else -np.inf
    rows, days, faults = rows.dropna(subset="value"), {}, []
    for date, minutes, readings in _by_date(rows):
        if fault := _fault(minutes):
            faults.append(f"{date} ({fault})")
        else:
            days[date] = (readings * factor * (len(readings) // HOURS if is_energy else 1)).clip(floor)
    if not days:
        raise InputError(f"{header!r} has no whole day of hourly or finer readings: {', '.join(faults[:3])}.")
    absent = np.setdiff1d(np.arange(min(days), max(days)), rows["when"].to_numpy("datetime64[D]"))
    if faults := faults + [f"{date} (absent)" for date in absent if not str(date).endswith("02-29")]:
        _left_out(f"{path}: {header!r} has gaps, repeated hours or clock changes on", faults)
    return days


def _check_sign(column: Column, values: Floats) -> None:
    """Meters differ in which direction they count as positive. A load may dip below 0, and so may PV at night."""
    drawn = -values.min() > max(STANDBY, 0.1 * values.max())
    if (column.name == "pv" and drawn) or (column.name == "load" and values.sum() < 0):
        raise InputError(
            f"{column.header!r} goes down to {values.min():g} kW, but the {column.name} must be positive. "
            f"If the file counts it as negative, change the sign of `{column.name}_scale` (1 by default)."
        )


def _by_date(rows: pd.DataFrame) -> Iterator[tuple[np.datetime64, Any, Floats]]:
    """Each date's minutes and readings in order. A row that only repeats another is dropped."""
    rows = rows.drop_duplicates().sort_values("when")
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
