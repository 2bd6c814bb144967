"""From a module to a traced program, and from that to the bytes of each format and back."""

import io
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch.export import Dim, ExportedProgram

from lit_rl.exporting.checking import Runner
from lit_rl.exporting.interface import BATCH, Standalone, unused
from lit_rl_datamodules.spaces import tensors_of
from lit_rl_datamodules.support.extras import import_extra

TRACED_ROWS = 3
"""PyTorch would take a size of 1 for a fixed one."""


def trace(module: Standalone, arrays: Sequence[NDArray[Any]]) -> ExportedProgram:
    """The module's graph for any batch, without the paths of its source files."""
    arguments = module.arguments([array[:TRACED_ROWS] for array in arrays])
    axes = [
        {axis: Dim.DYNAMIC for axis, size in enumerate((None, *port.shape)) if size is None}
        for port in module.signature.inputs
    ]
    shapes = module.arranged(axes)
    try:
        program = torch.export.export(module, arguments, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        try:  # slower, but it follows `len(batch)`
            program = torch.export.export(module, arguments, dynamic_shapes=shapes, strict=True)
        except Exception:
            raise error from None
    if any(set(repr(key)[1:-1]) & set("'\"\\") for leaf in module.leaves for key in leaf.path):
        program.example_inputs = None  # with them, PyTorch writes checks as source code, and does not escape the keys
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in [*part.graph.nodes]:
                node.meta.pop("stack_trace", None)
                if _is_layout_hint(node):
                    node.replace_all_uses_with(node.args[0])
                    part.graph.erase_node(node)
            part.recompile()
    return program


def _is_layout_hint(node: torch.fx.Node) -> bool:
    """Whether it is the `as_strided` of `tasks.stored`, which changes nothing and which ONNX makes a gather."""
    if node.target is not torch.ops.aten.as_strided.default or len(node.args) > 3:
        return False
    before, after = (
        str((each.meta["val"].shape, each.meta["val"].stride())) for each in (node.all_input_nodes[0], node)
    )
    return before == after


def to_pt2(module: Standalone, program: ExportedProgram) -> tuple[bytes, Runner]:
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(content := file.getvalue())).module()
    return content, lambda arrays: [part.numpy(force=True) for part in tensors_of(loaded(*module.arguments(arrays)))]


def to_onnx(module: Standalone, program: ExportedProgram) -> tuple[bytes, Runner]:
    translations: Any = {torch.ops.aten.remainder.Scalar: _remainder} if module.any_size else None
    converted = torch.onnx.export(program, verbose=False, custom_translation_table=translations)
    assert converted is not None
    graph, ports = converted.model.graph, [*module.signature.inputs, *module.signature.outputs]
    # The exporter's own renaming does not notice a key such as "linear", which it has used for an inner value.
    names = [port.name for port in ports]
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    taken = {*names, *(value.name for value in inner)}
    for value in inner:
        if value.name in names:
            value.name = unused(value.name, taken)
            taken.add(value.name)
    for value, port in zip((*graph.inputs, *graph.outputs), ports, strict=True):
        value.name, value.shape = port.name, import_extra("onnx_ir").Shape([BATCH, *port.shape])
    import_extra("onnx_ir.passes.common").ClearMetadataAndDocStringPass()(converted.model)
    content = converted.model_proto.SerializeToString()
    runtime = import_extra("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # errors come as exceptions
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda arrays: session.run(None, dict(zip(names, arrays, strict=False)))


def _remainder(self: Any, other: Any) -> Any:
    """Of whole numbers. The exporter's own cannot divide by the size of an axis."""
    return import_extra("onnxscript").opset18.Mod(self, other)


FORMATS = {".onnx": to_onnx, ".pt2": to_pt2}
