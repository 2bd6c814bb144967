"""Checks of YAML from outside, made before any parser builds it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from lit_rl_datamodules import InputError

MAX_DEPTH = 32
MAX_REPEATED = 100_000
"""The most values that aliases may add."""


def read_yaml(text: str | bytes, name: str) -> Any:
    """Plain data, or an `InputError` that begins with `name`."""
    check_yaml(text, name)
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name} is not valid YAML: {error}") from error


@dataclass
class _Node:
    """A value in the text. `size` and `depth` count what it holds, with each alias written out."""

    anchor: str | None
    keys: set[str] | None = None
    """The keys so far, if it is a mapping."""
    items: int = 0
    size: int = 1
    depth: int = 0
    text: str | None = None


def check_yaml(text: str | bytes, name: str) -> None:
    """Refuse what would exhaust the stack or the memory, and a key given twice, of which a parser keeps the last.

    Text that is no YAML passes, since a flag's value need not be any.
    """

    def refusal(event: Any, cause: str) -> InputError:
        return InputError(f"{name}, line {event.start_mark.line + 1}: {cause}.")

    parents: list[_Node] = []
    anchors: dict[str | None, _Node] = {}
    repeated = 0
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text, yaml.SafeLoader):  # unlike loading, parsing does not recurse
            match event:
                case yaml.CollectionStartEvent():
                    parents.append(_Node(event.anchor, set() if isinstance(event, yaml.MappingStartEvent) else None))
                    if len(parents) > MAX_DEPTH:
                        raise refusal(event, f"it is nested more than {MAX_DEPTH} deep")
                    continue
                case yaml.CollectionEndEvent():
                    node = parents.pop()
                case yaml.ScalarEvent():
                    node = _Node(event.anchor, text=event.value)
                case yaml.AliasEvent() if any(parent.anchor == event.anchor for parent in parents):
                    raise refusal(event, f"the alias *{event.anchor} is inside the value that it stands for")
                case yaml.AliasEvent() if event.anchor in anchors:
                    node = anchors[event.anchor]
                    if (repeated := repeated + node.size) > MAX_REPEATED:
                        raise refusal(event, f"its aliases repeat more than {MAX_REPEATED:,} values")
                    if len(parents) + node.depth > MAX_DEPTH:
                        raise refusal(event, f"it is nested more than {MAX_DEPTH} deep")
                case _:
                    continue
            if node.anchor:
                anchors[node.anchor] = node
            if not parents:
                continue
            parent = parents[-1]
            if parent.keys is not None and parent.items % 2 == 0 and node.text not in (None, "<<"):
                if node.text in parent.keys:
                    raise refusal(event, f"the key `{node.text}` is given twice")
                parent.keys.add(str(node.text))
            parent.items += 1
            parent.size += node.size
            parent.depth = max(parent.depth, node.depth + 1)
