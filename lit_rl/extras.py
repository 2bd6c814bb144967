"""Optional packages."""

from importlib import import_module
from typing import Any

from lit_rl_datamodules import InputError


def import_extra(module: str, extra: str) -> Any:
    """Import a module that comes with one of lit_rl's extras."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"This needs the extra `{extra}`: pip install 'lit-rl[{extra}]' ({error}).") from error
