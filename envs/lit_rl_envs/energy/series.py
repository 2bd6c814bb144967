"""CSV time series of load, PV and prices, as whole days of readings."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lit_rl_datamodules import InputError
from lit_rl_envs.energy import cells, clocks, columns, tables, units
from lit_rl_envs.energy.csv_format import Format
from lit_rl_envs.reading import Floats, located, opened

type Days = dict[np.datetime64, Readings]
"""By the minute at which each begins."""
type Sources = Sequence[tuple[Path, str | None]]
"""Files, each of which may be known to hold just one series."""

STANDBY = 0.05
"""The kW that an inverter may draw on a day without sun."""
LONGEST_SHIFTED = 14
"""The most days that can run from another hour than midnight."""


class Readings(NamedTuple):
    """One day of one series."""

    values: Floats
    """In kW or for a kWh."""
    face: clocks.Minutes
    """When each begins."""

    @property
    def per_hour(self) -> int:
        return 60 // int(np.diff(np.unique(self.face)).min())

    @property
    def hours(self) -> int:
        return len(self.values) // self.per_hour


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
    wanted, first_minute = references(given, form, trained or {}), _first_minute(given)
    for column in given:
        name, header = column.name, column.header
        with located(column.path):
            if trained is not None:
                units.check_solvable(name, header, trained, form)
            factor = 0.0 if form.scales[name] == 0 else units.factor(name, header, wanted[name], form)
            days = _days(column, factor, units.is_energy(name, header, wanted, form), first_minute, form)
            _check_sign(column, np.concatenate([day.values for day in days.values()]))
            if twice := days.keys() & found.setdefault(name, {}).keys():
                raise InputError(f"an earlier file also has the {name} of {date_of(min(twice))}.")
            found[name] |= days
    return found


def columns_in(sources: Sources, form: Format) -> list[Column]:
    found = []
    offsets: dict[Path, set[Any] | None] = {}
    for path, only in sources:
        with opened(path) as text:
            texts, separator, title = tables.parse(text)
            times, offsets[path] = tables.take_times(texts, form)
            headers = columns.assign(texts, only, form)
            if "price" in headers:
                texts[headers["price"]] = units.without_currency(texts[headers["price"]], headers["price"])
            decimal = form.decimal or cells.decimal_mark(pd.concat([texts[h] for h in headers.values()]), separator)
            for name, header in headers.items():
                units.check_title(title, name, header, form)
                found.append(Column(path, name, header, times.assign(value=cells.numbers(texts[header], decimal))))
    for first, second in pairwise(offsets):
        if not form.timezone and offsets[first] != offsets[second]:
            raise InputError(f"{first} and {second} have different UTC offsets. Set `timezone` to that of your site.")
    return found


def common_dates(series: Mapping[str, Days]) -> list[np.datetime64]:
    """The days that every series has, with as many hours in each."""
    shared = sorted(set.intersection(*map(set, series.values())))
    dates = [date for date in shared if len({days[date].hours for days in series.values()}) == 1]
    if not dates:
        spans = ", ".join(f"{name} from {date_of(min(days))} to {date_of(max(days))}" for name, days in series.items())
        raise InputError(f"The series have no whole day in common: {spans}.")
    if partial := sorted(set.union(*map(set, series.values())).difference(dates)):
        _left_out("Not every series has all hours of", [*map(date_of, partial)])
    return dates


def date_of(start: np.datetime64) -> str:
    return str(start.astype("datetime64[D]"))


def _first_minute(given: Sequence[Column]) -> int:
    """When days begin. That is midnight, unless the series share whole days from another hour, such as noon."""
    spans: dict[str, list[Any]] = {}
    for column in given:
        if len(minutes := np.unique(_minutes(column.rows.dropna(subset="value")))) > 1:
            step = np.diff(minutes).min()
            spans.setdefault(column.name, []).extend([minutes[0] // step * step, minutes[-1] // step * step + step])
    first, last = max(map(min, spans.values()), default=0), min(map(max, spans.values()), default=0)
    # A long export that merely begins at some hour, or that is in UTC, still has its days from midnight.
    is_whole = 0 < last - first <= LONGEST_SHIFTED * clocks.MINUTES and (last - first) % clocks.MINUTES == 0
    # Times from 01:00 more likely mark the ends of their readings.
    return int(first % clocks.MINUTES) if is_whole and first % 60 == 0 and first % clocks.MINUTES != 60 else 0


def _minutes(rows: pd.DataFrame) -> clocks.Minutes:
    return rows["when"].to_numpy("datetime64[m]").astype(np.int64)


def _days(column: Column, factor: float, is_energy: bool, first_minute: int, form: Format) -> Days:
    path, name, header, rows = column
    floor = form.price_floor if name == "price" and form.price_floor is not None else -np.inf
    rows, days, faults = _in_order(rows.dropna(subset="value")), {}, []
    numbers, minutes = np.divmod(_minutes(rows) - first_minute, clocks.MINUTES)
    values, is_new = rows["value"].to_numpy(), ~rows.duplicated().to_numpy()
    by_day: dict[Any, Any] = rows.groupby(numbers).indices
    for number, own in by_day.items():
        start = np.datetime64(int(number) * clocks.MINUTES + first_minute, "m")
        # A row that only repeats another is dropped, unless the clocks repeat its hour.
        for kept in (own, own[is_new[own]]):
            if found := clocks.arrange(start, minutes[kept], form.timezone):
                day = Readings(values[kept[found[0]]] * factor, found[1])
                days[start] = day._replace(values=(day.values * (day.per_hour if is_energy else 1)).clip(floor))
                break
        else:
            faults.append(f"{date_of(start)} ({clocks.fault(minutes[kept], first_minute)})")
    if not days:
        raise InputError(f"{header!r} has no whole day of hourly or finer readings: {', '.join(faults[:3])}.")
    absent = np.setdiff1d(np.arange(numbers.min(), numbers.max()), numbers).astype("datetime64[D]")
    if faults := faults + [f"{date} (absent)" for date in absent if not str(date).endswith("02-29")]:
        _left_out(f"{path}: {header!r} has gaps or repeated hours on", faults)
    return days


def _in_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Earlier readings first, which tells the two of a repeated hour apart. Without offsets, the file's order does."""
    if rows["offset"].notna().any():
        return rows.iloc[(rows["when"] - rows["offset"]).argsort(kind="stable")]
    return rows[::-1] if np.sign(np.diff(_minutes(rows))).sum() < 0 else rows


def _check_sign(column: Column, values: Floats) -> None:
    """Meters differ in which direction they count as positive. A load may dip below 0, and so may PV at night."""
    drawn = -values.min() > max(STANDBY, 0.1 * values.max())
    if (column.name == "pv" and drawn) or (column.name == "load" and values.sum() < 0):
        raise InputError(
            f"{column.header!r} goes down to {values.min():g} kW, but the {column.name} must be positive. "
            f"If the file counts it as negative, change the sign of `{column.name}_scale` (1 by default)."
        )


def _left_out(cause: str, days: Sequence[str]) -> None:
    more = f" and {len(days) - 10} more" if len(days) > 10 else ""
    warnings.warn(f"{cause} {', '.join(days[:10])}{more}. These days are left out.", stacklevel=2)
