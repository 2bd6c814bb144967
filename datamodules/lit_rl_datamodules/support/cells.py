"""Values for the cells of a CSV file that a spreadsheet will open."""

from typing import Any

_FORMULA_MARKS = ("=", "+", "-", "@", "\t", "\r")


def as_cell(value: Any) -> Any:
    """Text that would be run as a formula gets an apostrophe, and a float loses the digits that are only rounding."""
    if isinstance(value, str) and value.startswith(_FORMULA_MARKS):
        return f"'{value}"
    return float(f"{value:.12g}") if isinstance(value, float) else value
