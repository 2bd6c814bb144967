"""Columns of text as times and numbers. Their index is the line number, which errors name."""

import warnings
from typing import NoReturn

import pandas as pd

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import MAX_NUMBER

type Texts = pd.Series[str]

DATE = r"\d{1,4}[./-] ?\d{1,2}[./-] ?\d{1,4}|\d{1,2}[ -][A-Za-z]{3,9}[ -]\d{2,4}|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
_OFFSET = r"(?i)(?<=\d:\d\d)(?:\.\d+)? ?(?:Z|UTC|GMT|(?:UTC|GMT)?([+-])(\d\d):?(\d\d)?)$"
_MISSING = ("", "-", "--", "na", "n/a", "#n/a", "n/e", "nan", "null", "none")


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
    plain = _bare(texts)
    grouping = "," if decimal == "." else "."
    grouped = plain.str.fullmatch(rf"[+-]?\d{{1,3}}(?:\{grouping}\d{{3}})+(?:\{decimal}\d*)?")
    stray = plain.str.contains(grouping, regex=False) & ~grouped
    values = pd.to_numeric(plain.str.replace(grouping, "").str.replace(decimal, "."), errors="coerce").astype(float)
    if (bad := (stray | ~(values.abs() <= MAX_NUMBER)) & ~plain.str.lower().isin(_MISSING)).any():
        _refuse(texts[bad], f"is not a number with {decimal!r} as its decimal mark")
    return values


def _bare(texts: Texts) -> Texts:
    return texts.str.replace("[\\s'\u2019]", "", regex=True).str.replace("\u2212", "-")


def decimal_mark(texts: Texts, separator: str) -> str:
    """The decimal mark that a file's numbers show, given the `separator` of its columns."""
    marked = _bare(texts[texts.str.contains("[.,]")])
    telling = marked[~marked.str.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")]
    if not telling.empty:
        last = max(".,", key=telling.iloc[0].rfind)
        return last if telling.iloc[0].count(last) == 1 else ".,".replace(last, "")
    if marked.empty or (separator == "," and not marked.str.contains(",").any()):
        return "."
    return _refuse(marked, "may have a decimal or a thousands mark. Set `decimal`")


def _refuse(texts: Texts, problem: str) -> NoReturn:
    raise InputError(f"line {texts.index[0]}: {texts.iloc[0][:60]!r} {problem}.")
