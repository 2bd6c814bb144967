"""Arguments as plain data, which `torch.load(weights_only=True)` accepts."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.support.names import name_of

UNSAVED = "<not saved>"


def to_plain(arguments: Mapping[str, Any], code: Collection[str]) -> dict[str, Any]:
    """Copy `arguments`, with `UNSAVED` for each that is not plain. Those in `code` store classes by name."""
    saved = {}
    for name, value in arguments.items():
        try:
            saved[name] = _plain(value, classes=name in code)
        except TypeError:
            saved[name] = UNSAVED
    return saved


def _plain(value: Any, classes: bool) -> Any:
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if isinstance(value, PurePath):
        value = str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(_plain(item, classes) for item in value)
    if isinstance(value, Mapping):
        # A class among keywords would come back as a string.
        return {_plain(key, classes): _plain(item, False) for key, item in value.items()}
    if classes and isinstance(value, type) and "<locals>" not in value.__qualname__:
        return name_of(value)
    raise TypeError


def supply_again(missing: Iterable[str], saved: Mapping[str, Any], flag: str) -> InputError:
    """The error for arguments that a checkpoint cannot provide."""
    lines = [
        f"  `{name}` (--{flag}.{name}): "
        + ("it was not plain data" if saved[name] == UNSAVED else f"it was {saved[name]!r}")
        for name in missing
    ]
    return InputError(
        "A checkpoint holds only plain data, and never imports code or calls a function. "
        "Supply these arguments again:\n" + "\n".join(lines)
    )
