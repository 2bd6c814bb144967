"""Calls a compiled graph again without the checks and the gathering of inputs that `torch.compile` does each time.

These run on processor caches that the last update has emptied, and so take as long as a small network does. The first
calls with each set of shapes go through `torch.compile`, and show which tensors the graph took and gave.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, cast

from torch import Tensor

from lit_rl.engine.compile.inductor import Graph
from lit_rl_datamodules.spaces import Tree, tensors_of


class Shortcut:
    """A function of nested tensors, which remembers the graph that each set of shapes led to.

    Args:
        compile: Given a wrapper for the graphs that its backend makes, returns the compiled function.
    """

    def __init__(self, compile: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        # PyTorch's caches keep the wrapper, so a strong reference would keep the model alive.
        self._checked = compile(partial(Shortcut._watch, cast("Shortcut", weakref.proxy(self))))
        self._known: dict[tuple[Any, ...], _Direct] | None = None
        """The direct call for each set of shapes. None while every call is checked."""
        self._seen: dict[tuple[Any, ...], _Direct] = {}
        """The latest checked call for each."""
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
        layouts = tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors])
        if direct := self._known.get(layouts):
            return direct(tensors)
        result = self._checked(*inputs)
        if self._latest and (direct := _Direct(*self._latest, tensors, result)).possible:
            if layouts in self._seen and direct.repeats(self._seen[layouts]):
                self._known[layouts] = direct
            self._seen[layouts] = direct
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


class _Direct:
    """Repeats for new `tensors` the call in which `graph(*arguments)` gave `outputs`.

    It puts each new tensor where the old one was among the `arguments`, and arranges the outputs like `result`. That
    is not `possible` if a tensor was given twice, or one in `result` did not come from the graph.
    """

    def __init__(
        self, graph: Graph, arguments: Sequence[Any], outputs: Sequence[Any], tensors: list[Tensor], result: Tree
    ) -> None:
        given, made = ({id(item): index for index, item in enumerate(items)} for items in (tensors, outputs))
        self.possible = len(given) == len(tensors) and all(id(tensor) in made for tensor in tensors_of(result))
        self.graph, self.fixed = graph, [None if id(argument) in given else argument for argument in arguments]
        self._moves = [(place, given[id(each)]) for place, each in enumerate(arguments) if id(each) in given]
        self._arrange = _arranger(result, made) if self.possible else itemgetter(0)

    def repeats(self, other: _Direct) -> bool:
        """Whether both read the same tensors besides the inputs. A new one may be a number that Python has drawn."""
        return self.graph is other.graph and [*map(id, self.fixed)] == [*map(id, other.fixed)]

    def __call__(self, tensors: list[Tensor]) -> Any:
        arguments = self.fixed.copy()
        for place, index in self._moves:
            arguments[place] = tensors[index]
        return self._arrange(self.graph(*arguments))


def _arranger(tree: Tree, places: dict[int, int]) -> Callable[[Sequence[Any]], Tree]:
    """A function from a graph's outputs to a new `tree`, given the place among them of each of its tensors' ids."""
    if isinstance(tree, Tensor):
        return itemgetter(places[id(tree)])
    if isinstance(tree, dict):
        entries = [(key, _arranger(part, places)) for key, part in tree.items()]
        return lambda outputs: {key: take(outputs) for key, take in entries}
    if isinstance(tree, tuple) and tree:
        make, parts = getattr(tree, "_make", tuple), [_arranger(part, places) for part in tree]
        return lambda outputs: make([take(outputs) for take in parts])
    return lambda outputs: tree
