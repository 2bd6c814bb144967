"""CSV files as spreadsheets save them: any separator, titles, empty rows, and numbers with either decimal mark."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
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
    usual = (mark for mark in "\t;|," if 2 * sum(mark in line for line in lines) >= len(lines))
    rows = rows_in(text, separator := next(usual, ","))
    widths = {line: max(at for at, cell in enumerate(row, 1) if cell) for line, row in rows.items()}
    # A title is narrower than the table, and has no number after its first cell as a short row of data has.
    counts = Counter(width for width in widths.values() if width > 1)
    width = max(counts, key=lambda each: (counts[each], each), default=1)
    begun = (n for n, row in rows.items() if widths[n] >= width or all(map(is_number, row[1 : widths[n]] or row[:1])))
    first, width = next(begun, 0), max(widths.values(), default=0)
    rows = {line: [*row, *[""] * width] for line, row in rows.items() if line >= first}
    used = [at for at in range(width) if any(row[at] for row in rows.values())]
    if len(rows) < 2:
        raise InputError("the file has no table of two rows or more.")
    return Sheet({line: [row[at] for at in used] for line, row in rows.items()}, separator)


def rows_in(text: str, separator: str) -> Rows:
    """Those that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        return {reader.line_num: [*map(str.strip, row)] for row in reader if "".join(row).strip()}  # noqa: B035
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}.") from None


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?", _bare(cell), re.IGNORECASE))


def decimal_mark(cells: Iterable[tuple[int, str]], separator: str) -> str:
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
    raise InputError("line {}: {!r} may have a decimal or a thousands mark. Set `decimal`.".format(*unclear[0]))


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
