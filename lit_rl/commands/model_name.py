"""The algorithm that flags and configs name, which the parser gets in one spelling."""

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any

from lit_rl import algorithms
from lit_rl.commands.configs import flag_values, load_config, peek_config
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.loading import BUNDLED
from lit_rl_datamodules import InputError

_MODEL_FLAGS = ("--model", "--model.class_path")
_OTHER_NAMES = {"recurrentppo": "PPO --model.recurrent lstm", "maskableppo": "PPO", "her": "SAC --model.hindsight true"}


class ModelName:
    """Puts the algorithm that is named last in the place of each that is named.

    The parser then refuses an argument that the last algorithm lacks. If it saw the class change from one flag or
    config to the next, it would silently drop that argument.
    """

    def __init__(self, flags: Sequence[str]) -> None:
        self._names = [name for name in _classes_in(flags) if isinstance(name, str) and _is_name(name)]

    @property
    def bundled(self) -> Any:
        """The algorithm, if it is one of ours. A bare name that is none of ours is refused."""
        if not self._names or "." in (name := _exact(self._names[-1]).removeprefix("lit_rl.")):
            return BUNDLED.get(self._names[-1].rpartition(".")[2]) if self._is_ours() else None
        if name not in BUNDLED and not any(each.__name__ == name for each in _subclasses(Algorithm)):
            close = _OTHER_NAMES.get(name.lower()) or "".join(get_close_matches(name.upper(), BUNDLED, 1))
            advice = (
                f"Write `--model {close}`" if close else f"Use one of {', '.join(BUNDLED)}, or your own as module:Class"
            )
            raise InputError(f"There is no algorithm {name}. {advice}.")
        return BUNDLED.get(name)

    def _is_ours(self) -> bool:
        return bool(self._names) and self._names[-1].startswith("lit_rl.")

    def in_flags(self, flags: Sequence[str]) -> list[str]:
        spell: dict[str, Callable[[str], str]] = {**dict.fromkeys(_MODEL_FLAGS, self._final), "--model.help": _exact}
        return [
            flag.removesuffix(value) + spell[name](value) if name in spell else flag
            for flag, (name, value) in zip(flags, flag_values(flags), strict=True)
        ]

    def load_config(self, text: str, path: Any = None) -> Any:
        """Load YAML with the names replaced. The parser calls this for configs, their parts and the values of flags."""
        config = load_config(text, path)
        if isinstance(config, dict):
            whole = config if path or "data" in config else None  # a flag's own dict may have a key `model` too
            for section, key in ((whole, "model"), (config, "class_path"), (config.get("model"), "class_path")):
                if isinstance(section, dict) and section.get(key) in self._names:
                    section[key] = self._final(section[key])
        return config

    def _final(self, name: str) -> str:
        return _exact(self._names[-1]) if name in self._names else name


def _classes_in(flags: Sequence[str]) -> Iterator[Any]:
    for name, value in flag_values(flags):
        if value and name in _MODEL_FLAGS:
            yield value if _is_name(value) else peek_config(value).get("class_path")
        elif value and name in ("--config", "-c"):
            model = peek_config(value).get("model")
            yield model.get("class_path") if isinstance(model, dict) else model


def _subclasses(cls: Any) -> Iterator[type]:
    """The parser also finds a class of the user's by its bare name, once that is imported."""
    for each in cls.__subclasses__():
        yield from (each, *_subclasses(each))


def _is_name(text: str) -> bool:
    """Whether the value of `--model` names a class, as opposed to a file, or to YAML."""
    return bool(re.fullmatch(r"[\w.-]+(:[\w.]+)?", text)) and not text.endswith((".yaml", ".yml", ".json"))


def _exact(name: str) -> str:
    """The spelling that the parser takes: a bundled algorithm in its own letter case, and any other with no colon."""
    return next((known for known in algorithms.__all__ if known.lower() == name.lower()), name.replace(":", "."))
