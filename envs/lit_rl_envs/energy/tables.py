"""A CSV file as a table of texts, and the times of its rows."""

import re
from itertools import zip_longest
from typing import Any

import pandas as pd

from lit_rl_datamodules import InputError
from lit_rl_envs import sheets
from lit_rl_envs.energy import cells, clocks
from lit_rl_envs.energy.csv_format import Format
from lit_rl_envs.reading import refuse_repeats

_DATE_AND_VALUE = rf"(?:{cells.DATE}).*[;,\t|]\W*\d|\d\W*[;,\t|]\W*(?:{cells.DATE})"
_UNIT = r"(?i)\W*(|[kmg]?wh?|\w*\W? ?/ ?[kmg]?wh|w/m[2²]|°c|units?)\W*"
_HOUR = r"(?i)(delivery |trading )?(hours?|hr|he|stunde|hora|heure)([ _]?(ending|beginning|of day))?"
_TOTAL = r"(?i)(totals?|sum|average|mean)\b"


def parse(text: str) -> tuple[pd.DataFrame, str, str]:
    """A table of texts whose index is the line number, the separator of its columns, and the title above its header.

    The table begins at the first row with a date, and the row before that is its header.
    """
    head = text[:20_000].splitlines()
    start = next((n for n, line in enumerate(head) if re.search(_DATE_AND_VALUE, line)), None)
    if start is None:
        raise InputError("no row has a date and then a value, separated by a comma, semicolon, tab or bar.")
    unquoted = re.sub('"[^"]*"', "", head[start])
    separator = next((mark for mark in "\t;|" if mark in unquoted), ",")
    rows = sheets.rows_in(text, separator)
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
    refuse_repeats(names, "the column")
    table.columns = pd.Index(names[: table.shape[1]])
    headers = [named, above] if has_units else [named]
    title = " ".join(" ".join(row) for line, row in rows.items() if line < first and row not in headers)
    return table.loc[:, (table != "").any()], separator, title


def take_times(table: pd.DataFrame, form: Format) -> tuple[pd.DataFrame, set[Any] | None]:
    """Take the columns of time out of `table`.

    Return each row's local time within its reading (`when`) and its `offset` from UTC, and the offsets that occur.
    """
    dated, timed = ([c for c in table if re.match(kind, table[c].iloc[0])] for kind in (cells.DATE, r"\d\d?:\d\d"))
    if not dated:
        raise InputError(f"line {table.index[0]} has no column that starts with a date.")
    whole = [column for column in dated if table[column].str.contains(":").any()]
    column = _time_column([*map(str, whole or timed or dated)], form)
    starts = cells.interval_starts(table[column])
    texts, are_ends = table[column] if starts is None else starts, form.stamps == "end" and starts is None
    texts = table[dated[0]] + " " + texts if column in timed else texts
    for other in dated + timed:
        del table[other]
    when, offsets = cells.times(texts, form.day_first)
    counted = next((str(each) for each in table if re.fullmatch(_HOUR, str(each))), None)
    if counted and (when == when.dt.normalize()).all():
        when, are_ends = _with_hours(when, table, counted, form), False
    if offsets is None and re.search(r"(?i)(utc|gmt)(?! ?[+-])", column):
        offsets = when - when
    if not are_ends and (late := texts.str.contains(r"[ T]24:00")).any():
        raise InputError(f"line {late.idxmax()} has 24:00, so times mark the readings' ends. Set `stamps` to 'end'.")
    if are_ends and column in timed:  # a day's last reading may end at 00:00 under its own date
        when += pd.to_timedelta(
            ((when.diff() < -pd.Timedelta(hours=22)) & (when == when.dt.normalize())).astype(int), "D"
        )
    when = when.dt.round("min") - pd.Timedelta(minutes=int(are_ends))
    if offsets is not None and form.timezone:
        utc = when - offsets
        when = utc.dt.tz_localize("UTC").dt.tz_convert(form.timezone).dt.tz_localize(None)
        offsets = when - utc
    return pd.DataFrame({"when": when, "offset": offsets}), None if offsets is None else set(offsets)


def _with_hours(dates: pd.Series[pd.Timestamp], table: pd.DataFrame, column: str, form: Format) -> Any:
    """When readings begin whose hours have a column, which counts from 0 or from 1. Minutes may have another."""
    hours = _counts(table.pop(column).str.replace(r"(?i)^he? ?|h$", "", regex=True), 25)
    minute = next((str(each) for each in table if re.fullmatch(r"(?i)min(ute)?s?", str(each))), None)
    minutes = 60 * hours + (0 if minute is None else _counts(table.pop(minute), 59))
    if form.stamps == "end" or (hours.groupby(dates).min() == 1).all() or (hours.min() > 0 and hours.max() >= 24):
        minutes -= 60
    # Markets also count a day's hours through to 23 or 25, whatever the clock shows.
    for date, own in minutes.groupby(dates):
        for face in clocks.faces(pd.Timestamp(str(date)).to_datetime64().astype("datetime64[m]"), 60, form.timezone)[
            1:
        ]:
            if sorted(own) == [*range(0, 60 * len(face), 60)]:
                minutes[own.index] = face[own.to_numpy() // 60]
                break
    return dates + pd.to_timedelta(minutes, "min")


def _counts(texts: cells.Texts, most: int) -> pd.Series[int]:
    values = pd.to_numeric(texts.str.replace(",", "."), errors="coerce")
    if (odd := ~values.isin(range(most + 1))).any():
        raise InputError(f"line {odd.idxmax()}: {texts[odd].iloc[0][:60]!r} is no whole number from 0 to {most}.")
    return values.astype(int)


def _time_column(names: list[str], form: Format) -> str:
    wanted = "end|to$" if form.stamps == "end" else "start|begin|from"
    pattern = rf"^{re.escape(form.columns['time'])}$" if "time" in form.columns else wanted
    chosen = names if len(names) == 1 else [name for name in names if re.search(pattern, name, re.IGNORECASE)]
    if len(chosen) != 1:
        raise InputError(f"{names} all hold times. Name the one to use as `time` in `columns`.")
    return chosen[0]
