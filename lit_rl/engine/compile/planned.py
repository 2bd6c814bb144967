"""Runs a generated `call` on buffers that are allocated once, as a CUDA graph does.

For a small network, `call` spends as long on allocating, viewing and checking tensors as on its kernels, and PyTorch's
wrappers around it take as long again.
"""

import ast
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch

from lit_rl import internals
from lit_rl.engine.compile.inductor import Graph

type Call = Callable[[list[Any]], Sequence[Any]]

MAX_KEPT_BYTES = 2**25
"""What one graph keeps at most. Further buffers are allocated in each call, where they can share memory."""
_ALLOCATE, _VIEW = "empty_strided_cpu", "reinterpret_tensor"


class _Called(NamedTuple):
    plan: Callable[[], Call | None]
    arguments: list[Any]
    outputs: Sequence[Any]


_calls: ContextVar[list[_Called] | None] = ContextVar("calls", default=None)


def watched(call: Call, source: ast.FunctionDef, names: dict[str, Any]) -> Call:
    """A module's `call`, which makes itself known to a `Planned` graph that leads to it."""

    def run(arguments: list[Any]) -> Sequence[Any]:
        if (calls := _calls.get()) is None:
            return call(arguments)
        calls.append(_Called(partial(plan, source, names), arguments.copy(), call(arguments)))
        return calls[-1].outputs

    return run


class Planned:
    """A compiled graph, which goes straight to its plan if its first call shows that PyTorch's wrappers add nothing.

    They do add something for a graph with a backward pass, or with results that are views of its arguments.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._is_new = graph, True
        self._call: Call | None = None
        self._written: list[int] = []
        """The places of the arguments that the graph changes."""

    def release(self) -> None:
        """Free the plan's buffers. PyTorch keeps this object until the process ends."""
        self._call = None

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if self._call is None:
            return self._first(arguments) if self._is_new else self._graph(*arguments)
        torch.autograd.graph.increment_version([arguments[place] for place in self._written])
        with torch.no_grad():
            return self._call([*arguments])

    def _first(self, arguments: Sequence[Any]) -> Sequence[Any]:
        calls: list[_Called] = []
        self._is_new, before = False, internals.write_counts(arguments)
        with _calls.set(calls):
            outputs = self._graph(*arguments)
        passed_on = len(calls) == 1 and _same(calls[0].arguments, arguments) and _same(calls[0].outputs, outputs)
        if passed_on and not any(getattr(output, "requires_grad", False) for output in outputs):
            counts = zip(before, internals.write_counts(arguments), strict=True)
            self._written = [place for place, (then, now) in enumerate(counts) if then != now]
            self._call = _without_autocast(calls[0].plan())
        return outputs


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return [*map(id, first)] == [*map(id, second)]


def _without_autocast(call: Call | None) -> Call | None:
    """The graph has the casts already. It is compiled anew if autocast is switched on or off."""
    if call is None or not torch.is_autocast_enabled("cpu"):
        return call
    result: Call = torch.autocast("cpu", enabled=False)(call)
    return result


def plan(source: ast.FunctionDef, names: dict[str, Any]) -> Call | None:
    """The function in `source`, with its private buffers and their views made now. None if it branches or loops.

    Its checks of shapes and strides are left out, so the caller must make them.
    """
    body = [statement for statement in source.body if not _callee(statement).startswith("assert_")]
    assigned = [name for statement in body for name in _names(statement, ast.Store)]
    is_straight = all(isinstance(statement, ast.Assign | ast.Expr | ast.Delete | ast.Return) for statement in body)
    if not is_straight or len(assigned) > len(set(assigned)):
        return None
    escaping, kept = _escaping(body), dict(names)

    class Views(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if ast.unparse(node.func) != _VIEW or not _is_fixed(node, kept):
                return self.generic_visit(node)
            kept[name := f"view_{len(kept)}"] = eval(ast.unparse(node), kept)
            return ast.Name(name)

    lines, room = list[str](), MAX_KEPT_BYTES
    for statement in (ast.parse(ast.unparse(each)).body[0] for each in body):  # `source` stays as it is.
        match statement:
            case ast.Assign([ast.Name(name)], value) if name not in escaping and _is_fixed(value, kept):
                tensor = eval(ast.unparse(value), kept)
                if (size := tensor.nbytes if _callee(statement) == _ALLOCATE else 0) <= room:
                    kept[name], room = tensor, room - size
                else:
                    lines.append(ast.unparse(statement))
            case ast.Delete():
                lines += [f"del {name}" for name in _names(statement, ast.Del) if name not in kept]
            case _:
                lines.append(ast.unparse(Views().visit(statement)))
    exec("\n    ".join(["def call(args):", *lines]), kept)
    call: Call = kept.pop("call")
    return call


def _escaping(body: Sequence[ast.stmt]) -> set[str]:
    """The names of buffers whose memory may be returned, or be held on to by an operator that is not known."""
    escaping: set[str] = set()
    for statement in reversed(body):
        callee = _callee(statement)
        is_known = callee in (_ALLOCATE, _VIEW) or callee.startswith(("cpp_fused", "extern_kernels."))
        is_alias = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Name)
        if not (is_known or is_alias) or escaping.intersection(_names(statement, ast.Store)):
            escaping.update(_names(statement, ast.Load))
    return escaping


def _is_fixed(node: ast.expr, kept: dict[str, Any]) -> bool:
    """Whether it is a kept buffer, a view of one or an allocation, with sizes that no call computes."""
    match node:
        case ast.Name(name):
            return isinstance(kept.get(name), torch.Tensor)
        case ast.Call(ast.Name(callee)):
            return callee in (_ALLOCATE, _VIEW) and kept.keys() >= set(_names(node, ast.Load))
    return False


def _callee(statement: ast.stmt) -> str:
    value = getattr(statement, "value", None)
    return ast.unparse(value.func) if isinstance(value, ast.Call) else ""


def _names(node: ast.AST, use: type[ast.expr_context]) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)]
