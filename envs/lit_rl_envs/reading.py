"""What every reader of instance files needs."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules import InputError

type Floats = NDArray[np.float64]

MAX_BYTES = 64 * 2**20
MAX_NUMBER = 1e12


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put `where` before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def text_of(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"the file is larger than {MAX_BYTES // 2**20} MB.")
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"the file cannot be read ({error.strerror}).") from None
    if "\0" in text:
        raise InputError("the file is not UTF-8 text. Save it as that.")
    if not text.strip():
        raise InputError("the file is empty.")
    return text


def records(text: str, stem: str) -> list[tuple[str, dict[str, Any]]]:
    """The name and the fields of each object of a JSON list, or of a single object."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the file is not valid JSON ({error}).") from None
    items = [fields(item, "an instance") for item in (data if isinstance(data, list) else [data])]
    if not items:
        raise InputError("the file holds no instance.")
    names = [stem] if len(items) == 1 else [f"{stem}_{index}" for index in range(len(items))]
    return [(str(item.get("name") or name), item) for name, item in zip(names, items, strict=True)]


def fields(value: Any, what: str) -> dict[str, Any]:
    """A JSON object, with its keys in lower case."""
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a JSON object, not {_short(value)}.")
    return {str(key).strip().lower(): item for key, item in value.items()}


def need(record: Mapping[str, Any], key: str) -> Any:
    if record.get(key.lower()) is None:
        raise InputError(f"`{key}` is missing.")
    return record[key.lower()]


def listed(value: Any, what: str, length: int | None = None) -> list[Any]:
    if not isinstance(value, list) or length not in (None, len(value)):
        raise InputError(f"{what} must be a list{f' of {length} numbers' if length else ''}, not {_short(value)}.")
    return value


def number(value: Any, what: str, low: float = -MAX_NUMBER, high: float = MAX_NUMBER) -> float:
    """A number, or the text of one."""
    try:
        result = float(value)
    except TypeError, ValueError, OverflowError:
        result = math.nan
    if not low <= result <= high:
        raise InputError(f"{what} must be a number from {low:g} to {high:g}, not {_short(value)}.")
    return result


def whole(value: Any, what: str, low: int = 0) -> int:
    result = number(value, what, low)
    if not result.is_integer():
        raise InputError(f"{what} must be a whole number, not {_short(value)}. Use a smaller unit.")
    return int(result)


def point(value: Any, what: str) -> list[float]:
    return [number(each, what) for each in listed(value, what, 2)]


def _short(value: Any) -> str:
    return text if len(text := repr(value)) <= 60 else f"{text[:57]}..."
