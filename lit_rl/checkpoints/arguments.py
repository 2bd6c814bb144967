"""A model's arguments as a checkpoint holds them: plain data, in which a class is its name."""

import copy
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import nn, optim

from lit_rl.networks.memory import cell_named
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.names import find_imported
from lit_rl_datamodules.support.plain import UNSAVED, to_plain

CODE: dict[str, tuple[type, ModuleType | None]] = {
    **dict.fromkeys(("encoder", "actor", "critic", "q_network"), (nn.Module, None)),
    "activation_fn": (nn.Module, nn),
    "recurrent": (nn.Module, nn),
    "optimizer": (optim.Optimizer, optim),
}
"""For each argument that names code, the base class that a checkpoint may name, and where bare names are found."""


class ArgumentRecord:
    """What a model was made with, and what has been assigned since."""

    def __init__(self, own: Iterable[str], given: Iterable[str], inherited: Iterable[str]) -> None:
        self.values: dict[str, Any] = {}
        """Every argument as plain data, also those that a subclass passes to its parent."""
        self.own = list(own)
        """The names with which the class can be called again. A subclass may fix its parent's others."""
        self.given = set(given)
        """Those that were not left to their defaults."""
        self.inherited = set(inherited)
        """Those that came from a checkpoint, and not from the user."""
        self.unused: set[str] = set()
        """Those that have no effect beside the others."""
        self.missing: dict[str, Any] = {}
        """Those that training needs and that a checkpoint could not provide, with what it holds for them."""
        self.assigned_in_run: dict[str, Any] = {}
        """For each argument that was assigned during the latest run, the value with which that run began."""
        self.sizes: dict[str, int] = {}
        """For each size that may be None, the value that None stands for on a single rank."""
        self._untouched: dict[str, Any] = {}

    def write(self, values: Mapping[str, Any]) -> None:
        self.check()
        self.values.update(values)
        self._untouched = copy.deepcopy(self.values)

    def check(self) -> None:
        """Refuse a change that no assignment could see, such as one inside a dict of `hparams`."""
        if self.values != self._untouched and repr(self.values) != repr(self._untouched):  # NaN equals nothing
            raise InputError(
                "An argument was changed in place, inside `hparams` or `arguments`, where that has no effect. "
                "Assign a whole new value, or pass it to the constructor."
            )

    def holds(self, name: str, value: Any) -> bool:
        """Whether `value` is known to be what is recorded for the argument `name`."""
        saved = self.values[name]
        return saved != UNSAVED and bool(_canonical(name, saved) == _canonical(name, plain(name, value)))


def plain(name: str, value: Any) -> Any:
    """What a checkpoint holds for this value of the argument `name`."""
    return to_plain({name: value}, CODE)[name]


def differ(name: str, old: Any, new: Any) -> bool:
    """Whether two saved values are known to differ. None is a default, which may well stand for the other value."""
    return all(value not in (None, UNSAVED) for value in (old, new)) and _canonical(name, old) != _canonical(name, new)


def changed_arguments(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    """The saved arguments that are known to have another value now. None is the same as no items."""
    known = (name for name in old.keys() & new.keys() if UNSAVED not in (old[name], new[name]))
    filled = (name for name in known if any(value not in (None, [], (), {}) for value in (old[name], new[name])))
    return {name for name in filled if _canonical(name, old[name]) != _canonical(name, new[name])}


def unavailable(saved: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of `names` that were not plain data, or that name a class which is not imported."""

    def is_lost(name: str, value: Any) -> bool:
        return value == UNSAVED or (name in CODE and value is not None and not find_imported(value, *CODE[name]))

    return [name for name in names if is_lost(name, saved[name])]


def _canonical(name: str, value: Any) -> Any:
    """One form for the spellings of a class, for `module:Name` and `module.Name`, and for a list and a tuple."""
    if isinstance(value, dict):
        return {key: _canonical(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(name, item) for item in value]
    if name == "recurrent" and isinstance(cell := cell_named(value), type):
        return cell
    imported = find_imported(value, *CODE[name]) if name in CODE else None
    return imported or (value.replace(":", ".") if isinstance(value, str) else value)
