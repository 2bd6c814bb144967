"""CSV files as spreadsheets save them: any separator, titles, empty rows, and numbers with either decimal mark."""

import csv
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import MAX_NUMBER

type Rows = dict[int, list[str]]
"""The cells of each line, by its number."""

MISSING = ("", "-", "--", "na", "n/a", "#n/a", "n/e", "nan", "null", "none")
_SPACERS = re.compile("[\\s'\u2019]")
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Sheet(NamedTuple):
    rows: Rows
    """All of one length."""
    separator: str


def parse(text: str) -> Sheet:
    """The table in a file, from its first row that is as wide as most, without rows and columns that are empty."""
    lines = [re.sub('"[^"]*"', "x", line) for line in text[:1_000_000].splitlines()[:50] if line.strip()]
    marks = "\t;|,"
    throughout = (mark for mark in marks if all(mark in line for line in lines[len(lines) // 3 :]))
    usual = (mark for mark in marks if 2 * sum(mark in line for line in lines) >= len(lines))
    rows = rows_in(text, separator := next(chain(throughout, usual), ","))
    # A title is narrower than the table, and has no number after its first cell as a short row of data has.
    counts = Counter(map(_width, rows.values()))
    width = max((each for each in counts if each > 1), key=lambda each: (counts[each], each), default=1)
    for line, row in [*islice(rows.items(), 50)]:
        if _width(row) >= width or all(map(is_number, row[1 : _width(row)] or row[:1])):
            break
        del rows[line]
    if len(rows) < 2:
        raise InputError("the file has no table of two rows or more.")
    if re.fullmatch("(?i)(grand )?totals?:?|sum:?", name := rows[max(rows)][0]):
        raise InputError(f"line {max(rows)} seems to have totals. Remove it, or give it another name than {name!r}.")
    used = [at for at in range(max(counts)) if any(len(row) > at and row[at] for row in rows.values())]
    for row in rows.values():
        row[:] = [row[at] if at < len(row) else "" for at in used]
    return Sheet(rows, separator)


def _width(row: list[str]) -> int:
    return next(len(row) - at for at, cell in enumerate(reversed(row)) if cell)


def rows_in(text: str, separator: str) -> Rows:
    """Those that are not empty. Equal cells share their memory."""
    lines = (each[0] for each in re.finditer(r".*\n|.+", text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        return {reader.line_num: [sys.intern(cell.strip()) for cell in row] for row in reader if "".join(row).strip()}  # noqa: B035
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}.") from None


def check_names(names: Iterable[str]) -> None:
    """Refuse those with letters that were lost in reading, since they would be lost in the output too."""
    if odd := next((name for name in names if "\ufffd" in name), None):
        raise InputError(f"the name {odd[:60]!r} is not UTF-8 text. Save the file as CSV UTF-8.")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?", _bare(cell), re.IGNORECASE))


def decimal_mark(cells: Iterable[tuple[int, str]], separator: str, advice: str = "Set `decimal`") -> str:
    """The decimal mark that the numbers on these lines show, given the `separator` of the file's columns."""
    unclear = []
    for line, cell in cells:
        if "." in cell or "," in cell:
            if not _EITHER_MARK.fullmatch(bare := _bare(cell)):
                last = max(".,", key=bare.rfind)
                return last if bare.count(last) == 1 else ".,".replace(last, "")
            unclear.append((line, bare))
    if not unclear or (separator == "," and not any("," in bare for _, bare in unclear)):
        return "."
    raise InputError("line {}: {!r} may have a decimal or a thousands mark. {}.".format(*unclear[0], advice))


def number(line: int, cell: str, decimal: str) -> float:
    """A cell's number, or NaN if it marks a missing one."""
    grouping = "," if decimal == "." else "."
    bare = cell if cell.replace(decimal, "", 1).isdecimal() else _bare(cell)
    if bare.lower() in MISSING:
        return math.nan
    if grouping not in bare or re.fullmatch(rf"[+-]?\d{{1,3}}(?:\{grouping}\d{{3}})+(?:\{decimal}\d*)?", bare):
        with suppress(ValueError):
            if abs(value := float(bare.replace(grouping, "").replace(decimal, "."))) <= MAX_NUMBER:
                return value
    raise InputError(f"line {line}: {cell[:60]!r} is not a number with {decimal!r} as its decimal mark.")


def numbers(rows: Mapping[int, list[str]], separator: str, decimal: str | None) -> list[list[float]]:
    """Rows that have only numbers. Without `decimal`, they must show their mark."""
    mark = decimal or decimal_mark(((line, cell) for line, row in rows.items() for cell in row), separator)
    return [[number(line, cell, mark) for cell in row] for line, row in rows.items()]


def _bare(cell: str) -> str:
    return _SPACERS.sub("", cell).replace("\u2212", "-")
