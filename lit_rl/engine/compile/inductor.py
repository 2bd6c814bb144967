"""Every use of a private name of PyTorch's compiler. `tests/engine/test_inductor.py` fails when one changes.

Most imports are local, because they take a second and an eager run needs none of them.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch

type Graph = Callable[..., Sequence[Any]]
"""From the tensors that a traced function reads to those that it returns."""

_HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
_NO_KERNEL = 'extern "C" void kernel() {}\n'


class Kernel(NamedTuple):
    """A generated C++ function that is called `kernel`, with the types of its arguments."""

    types: list[str]
    source: str


def tracing(compiled: Callable[..., Any], pure: bool) -> Callable[..., Any]:
    """Let a result of `torch.compile` trace `autograd.grad`, and keep DDP from splitting its graph, which would fail.

    A `pure` function fails to compile if it changes a Python object. The settings hold only in the calling thread.
    """
    settings: dict[str, Any] = {"trace_autograd_ops": True, "optimize_ddp": False}
    if pure:
        settings["side_effect_replay_policy"] = "error"
    patched: Callable[..., Any] = torch._dynamo.config.patch(**settings)(compiled)
    return patched


def mark_static(*tensors: torch.Tensor) -> None:
    """Promise that these stay where they are, so that a CUDA graph may change them in place."""
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor)


def compile_error() -> type[Exception]:
    """What `torch.compile` raises when it, and not the function, fails."""
    return torch._dynamo.exc.TorchDynamoException


def recompile_limit_error() -> type[Exception]:
    return torch._dynamo.exc.FailOnRecompileLimitHit


def compile_graph(
    backend: str, graph: torch.fx.GraphModule, examples: list[Any], options: Any, forms: Any, version: str
) -> Graph:
    """What `torch.compile` does with a traced graph.

    Inductor takes `options`, and `forms` of some operators. It reuses only what it cached for the same `version`.
    """
    if _differentiates_a_loop(graph):
        raise NotImplementedError("the compiler gives wrong results for a `scan` with a backward pass")
    compiled: Any
    if backend != "inductor":
        compiled = torch._dynamo.lookup_backend(backend)(graph, examples)
        return cast(Graph, compiled)
    # The backend of that name would also start processes that each import PyTorch, though only a GPU needs them.
    from torch._inductor.compile_fx import compile_fx

    # The public `cache_key_tag` would not reach the cache keys of backward graphs. Any entry in this option does.
    option, tag = "unsafe_marked_cacheable_functions", {"lit_rl": version}
    options = options | _trusting_the_processor() | {option: getattr(torch._inductor.config, option) | tag}
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):  # so that `loading_with` sees it
        compiled = compile_fx(graph, examples, config_patches=options, decompositions=_Decompositions(forms))
    return cast(Graph, compiled)


class _Decompositions(dict[Any, Any]):
    """Inductor's table of operators' definitions, with `forms` in place of some.

    Inductor caches a graph only if it can pickle the table, which fails for its own entries. So only `forms` is saved.
    """

    def __init__(self, forms: Mapping[str, Any]) -> None:
        from torch._inductor.decomposition import select_decomp_table

        own = {getattr(torch.ops.aten, name).default: form for name, form in forms.items()}
        super().__init__(select_decomp_table() | own)
        self._forms = forms

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._forms,)


def _differentiates_a_loop(graph: torch.fx.GraphModule) -> bool:
    """Whether a gradient can flow through a `scan` in it, or in a graph inside it."""
    nodes = (node for part in graph.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes)
    results = (node.meta["example_value"] for node in nodes if str(node.target) == "scan")
    return any(tensor.requires_grad for result in results for tensor in result if isinstance(tensor, torch.Tensor))


def _trusting_the_processor() -> dict[str, bool]:
    """The option that spares a test build, of three seconds, for each vector extension that the processor lists."""
    import torch._inductor.config

    return {"cpp.vec_isa_ok": torch._inductor.config.cpp.vec_isa_ok is not False}


def prepare_in_background() -> threading.Thread:
    """Start what the first C++ build would begin with, chiefly a precompiled header, while Python traces."""
    import torch.utils.cpp_extension  # noqa: F401  Two threads must not import the same modules at once.
    from torch._inductor import codecache, config

    options = _trusting_the_processor()

    def prepare() -> None:
        with suppress(Exception), config.patch(options):  # The first real build reports a failure.
            _start_build(_HEADER + _NO_KERNEL, submit=None)

    (thread := threading.Thread(target=prepare, daemon=True)).start()
    threading.Thread(target=codecache.triton_key, daemon=True).start()
    return thread


def _start_build(source: str, submit: Any) -> Callable[[], Any]:
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Bindings

    started: Callable[[], Any] = Bindings.load_pybinding_async([], source, needs_vec_isa=True, submit_fn=submit)
    return started


def build_threads() -> int:
    from torch._inductor.async_compile import get_compile_threads

    return get_compile_threads()


def start_library(kernels: Mapping[str, Kernel]) -> Callable[[], str]:
    """Build one library with a module and a function of each kernel's name. The result waits for its path."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Bindings

    parts = []
    for name, (types, source) in kernels.items():
        arguments = ", ".join(f"parse_arg<{kind.replace('const ', '')}>(args, {at})" for at, kind in enumerate(types))
        call = Bindings.call_entry_function.format(arguments)
        parts.append(f"namespace {name} {{" + source.replace('extern "C"', "static"))
        parts.append(
            Bindings.suffix_template.format(
                arg_len=len(types), call_entry_func=call, entry_func=name, extra_parse_arg=""
            )
            + "}"
        )
    lines = "\n".join(parts).splitlines(keepends=True)
    includes = dict.fromkeys(line for line in lines if line.startswith("#include"))  # They cannot be in a namespace.
    source = "".join([*includes, *(line for line in lines if line not in includes), "\n", _NO_KERNEL])
    # With one thread, `submit` would build at once, and wait for a lock that its caller holds.
    finish = _start_build(source, AsyncCompile.submit if build_threads() > 1 else None)
    return lambda: str(finish().__self__.__file__)


@contextmanager
def loading_with(load: Callable[[str, str], ModuleType]) -> Iterator[None]:
    """Have `load(name, path)` import the modules that this thread generates or finds cached.

    Inductor imports one itself if that fails, as it may once a new PyTorch generates other code.
    """
    from torch._inductor import codecache

    usual: Callable[..., ModuleType] = vars(codecache)["_reload_python_module"]
    thread = threading.current_thread()

    def either(key: str, path: str, **options: Any) -> ModuleType:
        if threading.current_thread() is thread:
            with suppress(Exception):
                vars(module := load(key, path))["key"] = key
                return module
        return usual(key, path, **options)

    vars(codecache)["_reload_python_module"] = either
    try:
        yield
    finally:
        vars(codecache)["_reload_python_module"] = usual
