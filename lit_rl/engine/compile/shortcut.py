"""Calls a compiled graph again without the checks and the gathering of inputs that `torch.compile` does each time.

These run on processor caches that the last update has emptied, and so take as long as a small network does. The first
call with each set of shapes goes through `torch.compile`, and shows which tensors the graph took and gave.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from torch import Tensor

from lit_rl_datamodules.spaces import Tree, tree_map


class Shortcut:
    """A function of nested tensors, which remembers the graph that each set of shapes led to.

    Args:
        compile: Given a wrapper for the graphs that its backend makes, returns the compiled function.
    """

    def __init__(self, compile: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        # PyTorch's caches keep the wrapper, so a strong reference would keep the model alive.
        self._checked = compile(partial(Shortcut._watch, cast("Shortcut", weakref.proxy(self))))
        self._known: dict[tuple[Any, ...], Callable[[list[Tensor]], Any]] | None = None
        """The direct call for each set of shapes. None while every call is checked."""
        self._latest: tuple[Callable[..., Any], Sequence[Any], Sequence[Any]] | None = None
        """The graph that ran last, with its arguments and outputs."""

    def forget(self, trusted: bool) -> None:
        """Check the next call in full. Unless later ones are `trusted` to read the same objects, check them all."""
        self._known = {} if trusted else None

    def __call__(self, *inputs: Tree) -> Any:
        if self._known is None:
            return self._checked(*inputs)
        tensors: list[Tensor] = []
        _gather(inputs, tensors)
        shapes = tuple([tensor.shape for tensor in tensors])
        if direct := self._known.get(shapes):
            return direct(tensors)
        result = self._checked(*inputs)
        if self._latest and (direct := _direct(*self._latest, tensors, result)):
            self._known[shapes] = direct
        self._latest = None
        return result

    def _watch(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            outputs = graph(*arguments)
            self._latest = None if self._known is None else (graph, arguments, outputs)
            return outputs

        return watched


def _gather(tree: Tree, found: list[Tensor]) -> None:
    """Append the tensors of a tuple or dict. Unlike `tree_map`, this builds no new tree."""
    for part in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(part, Tensor):
            found.append(part)
        elif isinstance(part, tuple | dict):
            _gather(part, found)


def _direct(
    graph: Callable[..., Any], arguments: Sequence[Any], outputs: Sequence[Any], tensors: list[Tensor], result: Tree
) -> Callable[[list[Tensor]], Any] | None:
    """A function that repeats for new `tensors` the call in which `graph(*arguments)` gave `outputs`.

    It puts each new tensor where the old one was among the `arguments`, and arranges the outputs like `result`. That
    is impossible, and None is returned, if a tensor was given twice or one in `result` did not come from the graph.
    """
    given, made = ({id(item): index for index, item in enumerate(items)} for items in (tensors, outputs))
    returned: list[Tensor] = []
    _gather((result,), returned)
    if len(given) < len(tensors) or not all(id(tensor) in made for tensor in returned):
        return None
    fixed, moves = list(arguments), [(place, given[id(a)]) for place, a in enumerate(arguments) if id(a) in given]
    template = tree_map(lambda tensor: tensor, result)  # The caller may change the dicts of `result`.

    def call(new: list[Tensor]) -> Any:
        for place, index in moves:
            fixed[place] = new[index]
        fresh = graph(*fixed)
        return tree_map(lambda tensor: fresh[made[id(tensor)]], template)

    return call
