"""A CSV file as a table of texts, and the times of its rows."""

import csv
import io
import re
from itertools import zip_longest
from typing import Any

import pandas as pd

from lit_rl_datamodules import InputError
from lit_rl_envs.energy import cells
from lit_rl_envs.energy.csv_format import Format
from lit_rl_envs.reading import refuse_repeats

_DATE_AND_VALUE = rf"(?:{cells.DATE}).*[;,\t|]\W*\d|\d\W*[;,\t|]\W*(?:{cells.DATE})"
_UNIT = r"(?i)\W*(|[kmg]?wh?|\w*\W? ?/ ?[kmg]?wh|w/m[2²]|°c|units?)\W*"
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
    return pd.DataFrame({"when": when, "offset": offsets}), None if offsets is None else set(offsets)


def _time_column(names: list[str], form: Format) -> str:
    wanted = "end|to$" if form.stamps == "end" else "start|begin|from"
    pattern = rf"^{re.escape(form.columns['time'])}$" if "time" in form.columns else wanted
    chosen = names if len(names) == 1 else [name for name in names if re.search(pattern, name, re.IGNORECASE)]
    if len(chosen) != 1:
        raise InputError(f"{names} all hold times. Name the one to use as `time` in `columns`.")
    return chosen[0]
