"""How every command reads configs, and flags whose values are YAML."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

from lit_rl.commands.errors import as_message
from lit_rl.runs.yaml_text import check_yaml
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.paths import read_bytes

_TAKE_A_FILE = ("--config", "-c", "--model", "--data", "--trainer")
_load_unchecked = get_loader("yaml")


def flag_values(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """For each word, the value in it and the name of that value's flag. The word `--name` has an empty value."""
    for before, flag in zip(["", *flags], flags, strict=False):
        name, _, value = flag.partition("=") if flag.startswith(("--", "-c=")) else (before, "", flag)
        yield name, value


def check_flags_and_configs(flags: Sequence[str]) -> None:
    """Refuse malformed YAML in `flags` now, and in any file when a parser reads it."""
    for name, value in flag_values(flags):
        check_yaml(value, f"The value of {name}")
        if name in _TAKE_A_FILE and Path(value).is_file():
            try:
                Path(value).read_text(encoding="utf-8")
            except UnicodeDecodeError as error:
                raise InputError(f"{value} is not text in UTF-8: {error}") from error
    set_loader("yaml", load_config, exceptions=(yaml.YAMLError,))


@as_message()  # the parser would swallow the error, and take the text for a plain string
def load_config(text: str, path: Any = None) -> Any:
    """The parser's own loader of YAML, after our checks."""
    check_yaml(text, str(path or "A config"))
    try:
        return _load_unchecked(text)
    except ValueError as error:  # such as from an integer of 5,000 digits
        raise yaml.YAMLError(error) from error


def peek_config(given: str) -> dict[str, Any]:
    """The content of a file, or of YAML that stands in its place. The real parser reports what cannot be read."""
    content = b""
    with suppress(OSError):
        content = read_bytes(given)
    try:
        config = load_config(content.decode() or given, given if content else None)
    except yaml.YAMLError, ValueError:
        return {}
    return config if isinstance(config, dict) else {}
