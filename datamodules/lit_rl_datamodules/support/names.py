"""Code by name. A user's name may import a module; a checkpoint's name may not."""

import pkgutil
import sys
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.support.extras import advice


@cache
def load_plugins() -> None:
    """Import each entry of the group `lit_rl.envs`, and call it if it is a function."""
    for entry in entry_points(group="lit_rl.envs"):
        plugin = entry.load()
        if callable(plugin):
            plugin()


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def import_named(argument: str, value: Any, library: ModuleType | None = None) -> Any:
    """Resolve `module:Name`, `module.Name` or a bare name in `library`. Other values pass through."""
    if not isinstance(value, str):
        return value
    if found := find_imported(value, object, library):
        return found
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        problem = f"`{argument}` names {value!r}, which cannot be imported: {error}."
        raise InputError(f"{problem} {advice(error)}".rstrip()) from error


def find_imported(name: object, base: type, library: ModuleType | None = None) -> type | None:
    """Return the subclass of `base` that `name` refers to, if its module is already imported."""
    if not isinstance(name, str):
        return None
    found: object
    if library and name.isidentifier():
        classes = {key.lower(): value for key, value in vars(library).items() if isinstance(value, type)}
        found = classes.get(name.lower())
    else:
        module, _, path = name.rpartition(":" if ":" in name else ".")
        found = sys.modules.get(module)
        for part in path.split("."):
            # `getattr` would let a lazy module import something.
            found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, base) else None
