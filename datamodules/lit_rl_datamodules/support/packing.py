"""State as plain data and back, so that `torch.load(weights_only=True)` accepts arrays and generators."""

import random
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TAG = "<packed>"
_BIT_GENERATORS = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}


def pack(value: Any) -> Any:
    """A deep copy of `value` as plain data. It raises TypeError for an object that has no such form."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if kind in (list, tuple):
        return kind(map(pack, value))
    if kind in (dict, OrderedDict, Counter) and all(type(key) in (bool, int, float, str) for key in value):
        return kind({key: pack(item) for key, item in value.items()})
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        data = torch.tensor(np.frombuffer(value.tobytes(), np.uint8))
        return {_TAG: "array" if kind is np.ndarray else "scalar", "value": (data, value.dtype.str, value.shape)}
    if kind is dict:
        return {_TAG: "dict", "value": pack(list(value.items()))}
    if kind in (set, deque):
        return {_TAG: kind.__name__, "value": (pack(list(value)), getattr(value, "maxlen", None))}
    if isinstance(value, np.random.Generator):
        return {_TAG: "generator", "value": pack(value.bit_generator.state)}
    if isinstance(value, PurePath):
        return {_TAG: "path", "value": str(value)}
    raise TypeError(f"a {kind.__name__} is not plain data")


def unpack(packed: Any) -> Any:
    """The inverse of `pack`. Tensors come back on the CPU."""
    if isinstance(packed, Tensor):
        return packed.clone()
    if type(packed) in (list, tuple):
        return type(packed)(map(unpack, packed))
    if not isinstance(packed, dict):
        return packed
    if _TAG not in packed:
        return type(packed)({key: unpack(item) for key, item in packed.items()})
    match packed[_TAG], unpack(packed["value"]):
        case "array" | "scalar" as kind, (data, dtype, shape):
            array = np.frombuffer(bytearray(data.numpy()), dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case "dict", items:
            return dict(items)
        case "set", (items, _):
            return set(items)
        case "deque", (items, limit):
            return deque(items, limit)
        case "generator", state:
            bits = _BIT_GENERATORS[state["bit_generator"]](0)
            bits.state = state
            return np.random.Generator(bits)
        case _, path:
            return Path(path)


def map_tensors(function: Callable[[Tensor], Any], plain: Any) -> Any:
    """A copy of plain data with `function(tensor)` in place of each tensor."""
    if isinstance(plain, Tensor):
        return function(plain)
    if type(plain) in (list, tuple):
        return type(plain)([map_tensors(function, item) for item in plain])
    if type(plain) in (dict, OrderedDict):
        return type(plain)({key: map_tensors(function, item) for key, item in plain.items()})
    return plain


def global_generators(device: torch.device | None = None) -> Any:
    """The packed state of Python's, NumPy's and PyTorch's own generators. Apple's GPU counts if it is the `device`."""
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    on_mps = (torch.mps.get_rng_state(),) if device and device.type == "mps" else ()
    return (random.getstate(), *pack((np.random.get_state(), torch.get_rng_state(), on_gpu, *on_mps)))


def set_global_generators(packed: Any) -> None:
    python, numpy, on_cpu, on_gpu, *on_mps = unpack(packed)
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(on_cpu)
    if on_gpu is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(on_gpu)
    if on_mps and torch.backends.mps.is_available():
        torch.mps.set_rng_state(on_mps[0])
