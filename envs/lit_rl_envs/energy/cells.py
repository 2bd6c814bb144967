"""Columns of text as times and numbers. Their index is the line number, which errors name."""

import re
import warnings
from collections.abc import Iterator
from typing import NoReturn

import pandas as pd

from lit_rl_datamodules import InputError
from lit_rl_envs import sheets

type Texts = pd.Series[str]

DATE = r"\d{1,4}[./-] ?\d{1,2}[./-] ?\d{1,4}|\d{1,2}[ -][A-Za-z]{3,9}[ -]\d{2,4}|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
_OFFSET = r"(?i)(?<=\d:\d\d)(?:\.\d+)? ?(?:Z|UTC|GMT|(?:UTC|GMT)?([+-])(\d\d):?(\d\d)?)$"
_ZONE_NAME = r" ?\((?:CES?T|EES?T|WES?T|BST)\)"


def interval_starts(texts: Texts) -> Texts | None:
    """If a column has intervals, such as "13.03.2026 00:00 - 13.03.2026 01:00" or "00:00-01:00", their starts."""
    until, clock = r"(?:-|\u2013|/|to)", r"\d\d?:\d\d(?::\d\d)?"
    # Without spaces, a second time after a date and a time could be an offset from UTC, of which a file has two.
    space = " ?" if texts.str[-5:].nunique() > 2 and texts.str[-5:].str.fullmatch(clock).all() else " "
    forms = (
        rf"(.*{clock}\S*?) ?{until} ?(?:{DATE}).*{clock}.*",
        rf"(.*{clock}){space}{until}{space}{clock}",
        rf"({clock}){until}{clock}",
    )
    plain = texts.str.replace(_ZONE_NAME, "", regex=True)
    form = next((each for each in forms if re.fullmatch(each, plain.iloc[0])), None)
    return None if form is None else plain.str.replace(f"^{form}$", r"\1", regex=True)


def times(texts: Texts, day_first: bool | None) -> tuple[pd.Series[pd.Timestamp], pd.Series[pd.Timedelta] | None]:
    """The times on the clock as written, and their offsets from UTC if they have any."""
    plain, offsets = texts.str.replace(_OFFSET, "", regex=True), None
    if (zoned := plain != texts).any():
        if not zoned.all():
            _refuse(texts[~zoned], "has no UTC offset, as other lines do")
        sign, hours, minutes = (column for _, column in texts.str.extract(_OFFSET).fillna("0").items())
        size = pd.to_timedelta(60 * hours.astype(int) + minutes.astype(int), "min")
        offsets = size.where(sign != "-", -size)
    midnight = plain.str.contains(r"[ T]24:00")
    plain = _year_first(plain.str.replace(r"([ T])24:00", r"\g<1>00:00", regex=True), day_first)
    if (odd := plain.str.contains(r":\d\d.*(?:[+-]\d|[A-Za-z]{3})") | ~plain.str.contains(DATE)).any():
        _refuse(texts[odd], "is not a date with one time")
    parsed = pd.to_datetime(plain, format="ISO8601", errors="coerce")
    if parsed.isna().any():
        with warnings.catch_warnings(action="ignore"):
            parsed = pd.to_datetime(plain, format="mixed", errors="coerce")
    if parsed.isna().any():
        _refuse(texts[parsed.isna()], "is not a date and time")
    return parsed + pd.to_timedelta(midnight.astype(int), "D"), offsets


def _year_first(texts: Texts, day_first: bool | None) -> Texts:
    parts = texts.str.extract(r"^(\d{1,2})([./-]) ?(\d{1,2})\2 ?(\d{4}|\d\d)\b,?(.*)").dropna()
    if parts.empty:
        return texts
    first, mark, second, year, rest = (column for _, column in parts.items())
    if day_first is None:
        day_first = bool((mark == ".").all() or first.astype(int).max() > 12)
        if not day_first and second.astype(int).max() <= 12 and (first.astype(int) != second.astype(int)).any():
            _refuse(texts[parts.index], "may have its day or its month first. Set `day_first`")
    day, month = (first, second) if day_first else (second, first)
    if (month.astype(int) > 12).any():
        _refuse(texts[parts.index][month.astype(int) > 12], "has a month over 12")
    year = year.where(year.str.len() == 4, "20" + year)
    return (year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + rest).reindex(texts.index).fillna(texts)


def numbers(texts: Texts, decimal: str) -> pd.Series[float]:
    """The numbers in a column, with NaN where a value is missing."""
    return pd.Series([sheets.number(*pair, decimal) for pair in _by_line(texts)], texts.index, float)


def decimal_mark(texts: Texts, separator: str) -> str:
    return sheets.decimal_mark(_by_line(texts), separator)


def _by_line(texts: Texts) -> Iterator[tuple[int, str]]:
    return zip(texts.index.tolist(), texts.tolist(), strict=True)


def _refuse(texts: Texts, problem: str) -> NoReturn:
    raise InputError(f"line {texts.index[0]}: {texts.iloc[0][:60]!r} {problem}.")
