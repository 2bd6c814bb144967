"""Stand-ins for what lit_rl uses of Python 3.14 and PyTorch 2.16. Only the copy that `rewrite.py` makes loads them."""

import contextlib
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch


def _without(keyword: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop(keyword, None)
        return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def setting(variable: Any, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Foreach:
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, f"_foreach_{name}")


if sys.version_info < (3, 14):  # noqa: UP036
    sys.modules["annotationlib"] = annotationlib = types.ModuleType("annotationlib")
    annotationlib.Format = enum.IntEnum("Format", ["VALUE", "VALUE_WITH_FAKE_GLOBALS", "FORWARDREF", "STRING"])
    annotationlib.get_annotations = _without("format", inspect.get_annotations)
    inspect.signature = _without("annotation_format", inspect.signature)

if not hasattr(torch.cpu, "get_capabilities"):
    torch.cpu.get_capabilities = dict

if not hasattr(torch, "foreach"):
    sys.modules["torch.foreach"] = torch.foreach = _Foreach()

if "isolate_recompiles" not in inspect.signature(torch.compile).parameters:
    torch.compile = _without("isolate_recompiles", torch.compile)
    torch._dynamo.config.recompile_limit = 256  # noqa: SLF001
