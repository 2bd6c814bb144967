"""Imports the Python module that Inductor generates for a graph on a CPU.

Such a module holds C++ kernels, and a function `call` that runs them and the matrix products in order. Inductor would
build each kernel on its own, and three quarters of each build go to PyTorch's headers. Here they share a few builds.
"""

import ast
from collections.abc import Callable, Mapping
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from lit_rl.engine.compile import inductor, products
from lit_rl.engine.compile.inductor import Kernel
from lit_rl.engine.compile.planned import watched

CHARACTERS_PER_BUILD = 20_000
"""About as much C++ as takes as long to build as the headers do."""


def load(name: str, path: str) -> ModuleType:
    tree = ast.parse(Path(path).read_text(encoding="utf-8"))
    kernels = dict(filter(None, map(_kernel, tree.body)))
    tree.body = [statement for statement in tree.body if not _kernel(statement)]
    module = ModuleType(name)
    names = vars(module)
    names.update(_built(kernels), __file__=path)
    exec(compile(tree, path, "exec"), names)
    if "extern_kernels" in names:
        names["extern_kernels"] = products.for_this_processor(names["extern_kernels"])
    (call,) = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "call")
    names["call"] = watched(names["call"], call, names)
    return module


def _kernel(statement: ast.stmt) -> tuple[str, Kernel] | None:
    """The kernel that a statement defines, with its name."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), arguments)):
            return name, Kernel(*map(ast.literal_eval, arguments))
    return None


def _built(kernels: Mapping[str, Kernel]) -> dict[str, Callable[..., Any]]:
    """Each kernel as a Python function. They are shared out evenly among builds that run at once."""
    sizes = {name: len(kernel.source) for name, kernel in kernels.items()}
    count = min(inductor.build_threads(), len(kernels), 1 + sum(sizes.values()) // CHARACTERS_PER_BUILD)
    groups: list[list[str]] = [[] for _ in range(count)]
    for name in sorted(kernels, key=sizes.__getitem__, reverse=True):
        min(groups, key=lambda group: sum(map(sizes.__getitem__, group))).append(name)
    short = {name: f"kernel_{index}" for index, name in enumerate(kernels)}  # A module's name has a limit.
    builds = [inductor.start_library({short[name]: kernels[name] for name in group}) for group in groups]
    return {name: _function(path(), short[name]) for group, path in zip(groups, builds, strict=True) for name in group}


def _function(library: str, name: str) -> Callable[..., Any]:
    spec = spec_from_file_location(name, library)
    assert spec
    function: Callable[..., Any] = getattr(module_from_spec(spec), name)
    return function
