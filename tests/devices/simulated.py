"""A second device that computes on the CPU, and refuses what a GPU refuses.

Importing this registers the device with PyTorch, which cannot be undone, so its tests run in a process of their own.
"""

import copy
from functools import partial

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "simulated"
aten = torch.ops.aten
_COPIES = (aten.copy_, aten._to_copy, aten.to)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Backend(backend_registration._DummyBackendModule):
    """What PyTorch finds as `torch.simulated`. The device draws from the CPU's generator."""

    like_mps = False
    """Whether it lacks float64 and QR, as Apple's GPUs do."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend = Backend()
backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
DEVICE = torch.device(NAME, 0)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


class OnDevice(torch.Tensor):
    """A tensor that says it is on the device. Its values are in the CPU tensor `values_`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if backend.like_mps and values.dtype == torch.float64:
            raise TypeError("The device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        # A view of an ordinary tensor is ordinary even in inference mode, and the other way round.
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _compute(operator, *args, **kwargs or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on the device cannot become a NumPy array. Use `cpu()` first.")
        return self.values_.numpy().copy()

    def tolist(self):
        return self.values_.tolist()

    def data_ptr(self):
        return self.values_.data_ptr()

    def __repr__(self):
        return f"OnDevice({self.values_})"

    def __format__(self, spec):
        return format(self.values_, spec)

    def __deepcopy__(self, memo):
        twin = OnDevice(self.values_.clone()).requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "values_"}, memo))
        return twin

    def __reduce_ex__(self, protocol):
        return self.values_.__reduce_ex__(protocol)  # as a GPU's tensor is saved, and then mapped to the CPU


def _compute(operator, *args, **kwargs):
    """Run an operator on the CPU, if a GPU would take its arguments."""
    if operator is aten._copy_from.default:
        operator, args = aten.copy_.default, (args[1], args[0])
    _check(operator, args, kwargs)
    given = {id(leaf.values_): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, OnDevice)}
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    result = _ONLY_FOR_GPUS.get(operator, operator)(*host_args, **host_kwargs)
    if operator is aten.copy_.default:
        return args[0]
    if _target(operator, args, kwargs).type == "cpu":
        return result.clone() if id(result) in given else result

    def on_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        same = given.get(id(value))
        return same if same is not None and same.shape == value.shape else OnDevice(value)

    return tree_map(on_device, result)


def _lstm_cell(of_input, of_state, cell, input_bias, state_bias):
    i, f, g, o = (gates := of_input + input_bias + of_state + state_bias).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(of_input, of_state, state, input_bias, state_bias):
    (r, z, n), (own_r, own_z, own_n) = (of_input + input_bias).chunk(3, 1), (of_state + state_bias).chunk(3, 1)
    return torch.lerp((n + (r + own_r).sigmoid() * own_n).tanh(), state, (z + own_z).sigmoid()), of_state.clone()


_ONLY_FOR_GPUS = {aten._thnn_fused_lstm_cell.default: _lstm_cell, aten._thnn_fused_gru_cell.default: _gru_cell}
"""PyTorch's cells call these on any other device than the CPU, which has no kernel for them."""


def _target(operator, args, kwargs):
    """The device of the result. Inference mode leaves `to` whole, where other modes turn it into `_to_copy`."""
    if operator is aten.to.other:
        return args[1].device
    return next((leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.device)), DEVICE)


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.values_ if isinstance(value, OnDevice) else value


def _check(operator, args, kwargs):
    packet = operator.overloadpacket
    if backend.like_mps and packet is aten.linalg_qr:
        raise NotImplementedError("The device has no QR decomposition.")
    if packet in _COPIES or packet is aten._has_compatible_shallow_copy_type:
        return
    first_is_target = packet in _INDEXING or operator._schema.is_mutable
    if packet in _INDEXING:  # indices may be on the CPU
        args = (args[0], *args[2:])
    for place, value in enumerate(tree_leaves((args, kwargs))):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{operator} got a generator of the CPU for a tensor on the device.")
        on_cpu = isinstance(value, torch.Tensor) and not isinstance(value, OnDevice)
        if on_cpu and (value.ndim or (first_is_target and place == 0)):  # a scalar that is only read may be
            raise RuntimeError(f"{operator} expected all tensors on one device, but got the CPU and {DEVICE}.")


# These have no `OnDevice` among their arguments, or are called where PyTorch does not look for one.
_kernels = torch.library.Library("aten", "IMPL")
for _operator in (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default):
    _kernels.impl(_operator, partial(_compute, _operator), "PrivateUse1")
