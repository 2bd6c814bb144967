"""Runs a small network's PyTorch calls on NumPy, which takes a third of the time on a few rows.

The calls are recorded from one ordinary pass, so normalisers, layers and heads are still written once.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lit_rl import internals
from lit_rl.networks.layers import is_built_in

type Function = Callable[..., Sequence[Any]]

MAX_PRODUCTS = 2**18
"""Above this many multiplications NumPy would wake its threads, which then compete with PyTorch's."""
MIN_BLOCK_ROWS, MAX_BLOCKS = 16, 32
"""A narrow layer takes more rows than that in blocks. For a wider one, or more blocks, PyTorch's threads win."""
_ZERO = np.zeros((), np.float32)  # a Python number would be converted at each call


def _linear(rows: Any, weight: Any, bias: Any) -> Any:
    if len(rows) <= (block := MAX_PRODUCTS // weight.size):
        product = rows.dot(weight.T)
    else:
        product, columns = np.empty((*rows.shape[:-1], len(weight)), rows.dtype), weight.T.copy()
        for start in range(0, len(rows), block):
            rows[start : start + block].dot(columns, out=product[start : start + block])
    return product if bias is None else np.add(product, bias, out=product)


def _is_narrow(rows: Tensor, weight: Tensor) -> bool:
    block = MAX_PRODUCTS // max(1, weight.numel())
    return (
        0 < math.prod(rows.shape[:-1]) <= block * (MAX_BLOCKS if block >= MIN_BLOCK_ROWS else 1) and weight.numel() > 0
    )


def _scatter(base: Any, axis: int, indices: Any, value: float) -> Any:
    result = base.copy()
    np.put_along_axis(result, indices, value, axis)
    return result


def _layer_norm(values: Any, shape: tuple[int], weight: Any, bias: Any, eps: float) -> Any:
    (width,) = shape
    centred = values - np.add.reduce(values, -1, keepdims=True) / width
    return centred * (np.vecdot(centred, centred)[..., None] / width + eps) ** -0.5 * weight + bias


_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}

_ON_NUMPY: dict[Callable[..., Any], Callable[..., Any]] = {
    F.linear: _linear,
    F.layer_norm: _layer_norm,
    F.relu: lambda values, inplace: np.maximum(values, _ZERO),
    torch.tanh: np.tanh,
    torch.where: np.where,
    torch.addcmul: lambda base, first, second: base + first * second,
    torch.cat: lambda *parts: np.concatenate(parts[:-1], parts[-1]),
    Tensor.reshape: np.ndarray.reshape,
    Tensor.to: lambda values, dtype: values.astype(_DTYPES[dtype], copy=False),
    Tensor.new_zeros: lambda like, *shape: np.zeros(shape, like.dtype),
    Tensor.scatter: _scatter,
    Tensor.add: np.add,
    Tensor.sub: np.subtract,
    Tensor.mul: np.multiply,
    Tensor.exp: np.exp,
    Tensor.log: np.log,
    Tensor.rsqrt: lambda values: values**-0.5,
    Tensor.sum: np.add.reduce,
    Tensor.tanh: np.tanh,
    Tensor.clamp: lambda values, low, high: np.minimum(np.maximum(values, low), high),
    Tensor.argmax: np.ndarray.argmax,
    Tensor.lt: np.less,
    Tensor.mean: lambda values, axis, keep: np.add.reduce(values, axis, keepdims=keep) / values.shape[axis],
    Tensor.__getitem__: operator.getitem,
}


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, tuple[Any, ...], Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) not in (Tensor.dtype, Tensor.shape, Tensor.requires_grad):
            given = (*args[0], *args[1:]) if func is torch.cat else args
            self.calls.append((func, (*given, *(kwargs or {}).values()), result))
        return result


def lower(function: Callable[..., tuple[Tensor, ...]], network: nn.Module, *inputs: Tensor) -> Function | None:
    """`function` on NumPy arrays with the shapes of `inputs`. None if any part of it is not known.

    The result reads all other tensors, such as the weights of `network`, from their memory, so it sees changes that
    are made in place. It does not see new layers, hooks or devices.
    """
    if not all(tensor.is_cpu for tensor in inputs) or not is_built_in(network):
        return None
    with torch.no_grad(), _Recorder() as recorder:
        outputs = function(*inputs)
    if not all(isinstance(output, Tensor) for output in outputs):  # mixed actions are nested
        return None
    values: list[Any] = [tensor.numpy() for tensor in inputs]
    places, program = {id(tensor): place for place, tensor in enumerate(inputs)}, []
    for func, arguments, result in recorder.calls:
        if func not in _ON_NUMPY or (func is F.linear and not _is_narrow(*arguments[:2])):
            return None
        for argument in arguments:
            if id(argument) not in places:
                places[id(argument)] = len(values)
                values.append(argument.detach().numpy() if isinstance(argument, Tensor) else argument)
        sources = [places[id(argument)] for argument in arguments]
        try:
            value = _ON_NUMPY[func](*(values[source] for source in sources))
        except KeyError, TypeError, ValueError:  # another form of that call
            return None
        if not isinstance(value, np.ndarray) or (torch.from_numpy(value).dtype, value.shape) != (
            result.dtype,
            result.shape,
        ):
            return None
        places[id(result)] = len(values)
        # `itemgetter` gives a bare value for one index, and a list for a slice.
        fetch = operator.itemgetter(*sources if len(sources) > 1 else [slice(sources[0], sources[0] + 1)])
        program.append((_ON_NUMPY[func], fetch, len(values)))
        values.append(value)
    results = [places[id(output)] for output in outputs]
    for _, _, target in program:
        values[target] = None

    def run(*arrays: Any) -> Sequence[Any]:
        own = values.copy()  # so that threads can share the function
        own[: len(arrays)] = arrays
        for operation, fetch, target in program:
            own[target] = operation(*fetch(own))
        return [*map(own.__getitem__, results)]

    return run


class Lowered[T]:
    """Keeps what was made from a lowered network for as long as its layers, hooks and memory stay the same."""

    def __init__(self) -> None:
        self._kept: tuple[Wiring, T] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of the network has other memory

    def get(self, network: nn.Module, make: Callable[[], T], *inputs: Any) -> T:
        """The last result of `make`, or a new one if `network` or any of the `inputs` objects has changed."""
        if self._kept is None or not self._kept[0].matches(inputs):
            self._kept = Wiring(network, inputs), make()
        return self._kept[1]


class Wiring:
    """The objects and the memory that a network and its inputs consist of."""

    def __init__(self, network: nn.Module, inputs: Sequence[Any]) -> None:
        self._registries = internals.registries(network)
        self._tensors = [*network.parameters(), *network.buffers()]
        # Holding them keeps their ids from being reused.
        self._held = [*inputs, *chain.from_iterable(table.values() for table in self._registries)]
        self._then = self._now(inputs)

    def matches(self, inputs: Sequence[Any]) -> bool:
        return self._now(inputs) == self._then

    def _now(self, inputs: Sequence[Any]) -> list[int]:
        members = [id(member) for table in filter(None, self._registries) for member in table.values()]
        return [*members, *map(id, inputs), *map(Tensor.data_ptr, self._tensors)]
