"""Keeps networks that a user's factories make from sharing weights by accident."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy


class Maker:
    """Calls factories so that no two of its results share a parameter or a buffer. Ties inside one result stay."""

    def __init__(self) -> None:
        self._made: list[nn.Module] = []
        self._to_copy: dict[partial[Any], list[str]] = {}
        """Each factory's keywords that held modules or tensors before its first call, which may add some to a list."""

    def __call__(self, factory: Callable[..., Any], *arguments: Any) -> Any:
        """Modules and tensors among the keywords are copied, and so is a result that holds part of an earlier one."""
        if isinstance(factory, partial):
            given = {name: factory.keywords[name] for name in self._to_copy.get(factory, factory.keywords)}
            positional, copies = _with_copies((factory.args, given), {})
            self._to_copy[factory] = [name for name in given if copies[name] is not given[name]]
            factory = partial(factory.func, *positional, **factory.keywords | copies)
        made = factory(*arguments)
        if isinstance(made, nn.Module) and (memory := _memory(made)):
            if any(memory & _memory(earlier) for earlier in self._made):
                made = copy.deepcopy(made)
            self._made.append(made)
        return made


def _with_copies(value: Any, memo: dict[int, Any]) -> Any:
    """`value` with a copy of each module and tensor in it. One that holds none stays the same object."""
    if isinstance(value, Tensor) and not value.is_leaf:
        return value.detach().clone()
    if isinstance(value, nn.Module | Tensor):
        return copy.deepcopy(value, memo)
    if type(value) in (list, tuple):
        items = [_with_copies(item, memo) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if isinstance(value, dict):
        changed = {key: new for key, old in value.items() if (new := _with_copies(old, memo)) is not old}
        return value | changed if changed else value
    return value


def _memory(network: nn.Module) -> set[int]:
    """What identifies its tensors. Two parameters may be views of one block of memory."""
    tensors = chain(network.parameters(), network.buffers())
    return {id(t) if is_lazy(t) or t.is_sparse or not t.numel() else t.untyped_storage().data_ptr() for t in tensors}
