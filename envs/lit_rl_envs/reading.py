"""What every reader of instance files needs.

A key that a reader does not know may be a constraint, so it is refused by name. Only `NOTES` pass everywhere.
"""

import difflib
import json
import math
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from lit_rl_datamodules import InputError

type Floats = NDArray[np.float64]

MAX_BYTES = 64 * 2**20
MAX_NUMBER = 1e12
NOTES = (
    *("name", "id", "label", "title", "description", "author"),
    *("comment", "comments", "_comment", "$comment", "note", "notes", "remark", "remarks", "$schema"),
)
"""Keys that only describe an instance, and so may be passed over."""
KNOWN_COSTS = ("optimum", "optimal_value", "best_known", "reference")
"""Keys under which benchmarks publish an instance's results."""


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put `where` before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


@contextmanager
def opened(path: Path) -> Iterator[str]:
    """The content of a text file. The message of an `InputError` in the block begins with the file's name."""
    with located(path):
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
        yield text


def records(text: str, stem: str) -> list[tuple[str, dict[str, Any]]]:
    """The objects in a JSON list, or a single object, each with its `name` or else one made from the file's `stem`."""
    data = _parsed("JSON", lambda: json.loads(text, object_pairs_hook=_object_of))
    items = data if isinstance(data, list) else [data]
    if not items:
        raise InputError("the file holds no instance.")
    stems = [stem] if len(items) == 1 else [f"{stem}_{index}" for index in range(len(items))]
    return [(str(_lowered(item, "an instance").get("name") or stems[index]), item) for index, item in enumerate(items)]


def parse_records[T](path: Path, parse: Callable[[str, dict[str, Any]], T]) -> list[T]:
    """`parse(name, record)` for each of a file's `records`. An error names the file and the record."""
    parsed = []
    with opened(path) as text:
        for name, record in records(text, path.stem):
            with located(name):
                parsed.append(parse(name, record))
    return parsed


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Like `dict`, but a key that is given twice is refused."""
    if len(found := dict(pairs)) < len(pairs):
        refuse_repeats(key for key, _ in pairs)
    return found


class _StrictLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which PyYAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        with located(f"line {node.start_mark.line + 1}"):
            refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node


def yaml_data(text: str) -> Any:
    return _parsed("YAML or JSON", lambda: yaml.load(text.expandtabs(2), _StrictLoader))


def _parsed(language: str, parse: Callable[[], Any]) -> Any:
    try:
        return parse()
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"the file is not valid {language} ({' '.join(str(error).split())}).") from None


def fields(value: Any, what: str, keys: Collection[str], harmless: Collection[str] = ()) -> dict[str, Any]:
    """An object with its keys in lower case. The caller uses `keys`, and any other must be `harmless` or a note."""
    record = _lowered(value, what)
    known = {key.lower() for key in (*keys, *harmless, *NOTES)}
    for key in map(str, value):
        if key.strip().lower() not in known:
            raise InputError(f"{what} has the unknown key `{key[:60]}`. {advice_on(key, keys)}")
    return record


def _lowered(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a JSON object, not {_short(value)}.")
    return _object_of([(str(key).strip().lower(), item) for key, item in value.items()])


def advice_on(unknown: str, keys: Collection[str]) -> str:
    """A sentence that tells the user what to do about a key that is none of `keys`."""
    spellings = {key.lower(): key for key in keys}
    if close := difflib.get_close_matches(unknown.lower(), spellings, 1, 0.8):
        return f"Rename it if it means `{spellings[close[0]]}`, or remove it to go without."
    return f"Only {', '.join(keys)} can be kept to. Remove it to go without."


def refuse_repeats(names: Iterable[str], what: str = "the key") -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{what} `{name[:60]}` comes twice.")


def need(record: Mapping[str, Any], key: str) -> Any:
    """The value of a key that a result of `fields` must have."""
    if record.get(key.lower()) is None:
        raise InputError(f"`{key}` is missing.")
    return record[key.lower()]


def listed(value: Any, what: str, length: int | None = None) -> list[Any]:
    """`value`, if it is a list of this `length`. Here and below, `what` is how a message refers to the value."""
    if not isinstance(value, list) or length not in (None, len(value)):
        raise InputError(f"{what} must be a list{f' of {length} numbers' if length else ''}, not {_short(value)}.")
    return value


def number(value: Any, what: str, low: float = -MAX_NUMBER, high: float = MAX_NUMBER) -> float:
    """A number, or the text of one."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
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
    return text if len(text := reprlib.repr(value)) <= 60 else f"{text[:57]}..."
