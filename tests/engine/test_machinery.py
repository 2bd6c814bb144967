"""The speed machinery changes no result, goes by marks, and leaves nothing behind."""

import math
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn

from helpers import fit, small, task_for
from lit_rl import SAC
from lit_rl.engine.compile import allocator, lowering, products
from lit_rl.engine.compile.kernels import addmm, mm, tanh
from lit_rl.networks.layers import is_built_in
from lit_rl.networks.mlp import MLP
from lit_rl.networks.modes import TrainingMode


def test_the_compilers_forms_of_operators_agree_with_pytorchs():
    values = torch.cat([torch.linspace(-12, 12, 200_001), torch.tensor([1e-20, -1e30, math.inf, math.nan])])
    torch.testing.assert_close(tanh(values), values.tanh(), atol=0, rtol=5e-7, equal_nan=True)
    assert tanh(values).nan_to_num().abs().max() == 1
    left, right, bias = torch.randn(5, 3), torch.randn(7, 3).T, torch.randn(7)
    torch.testing.assert_close(mm(left, right), left @ right)
    torch.testing.assert_close(addmm(bias, left, right), torch.addmm(bias, left, right))
    for shapes in (((2, 5, 3), (2, 3, 4)), ((30, 9), (9, 2)), ((2, 30, 9), (2, 9, 3))):
        left, right = map(torch.randn, shapes)
        torch.testing.assert_close(mm(left, right), left @ right)
    assert mm(torch.ones(2049, 30), torch.ones(30, 40)) is NotImplemented
    assert tanh(values.double()) is mm(torch.ones(2, 9), torch.ones(9, 2)) is NotImplemented


@pytest.mark.parametrize("rows", [1, 64, 65, 1000])
def test_a_narrow_layer_on_numpy_agrees_with_pytorchs_on_any_number_of_rows(rows):
    layer, inputs = nn.Linear(64, 64), torch.randn(rows, 64)
    (result,) = lowering.lower(lambda given: (layer(given),), layer, torch.zeros(rows, 64))(inputs.numpy())
    torch.testing.assert_close(torch.from_numpy(result), layer(inputs))


@pytest.mark.parametrize("has_idle_avx512", [False, True])
def test_large_products_stay_in_float32_and_leave_pytorchs_setting_alone(has_idle_avx512, monkeypatch):
    monkeypatch.setattr(products, "has_idle_avx512", lambda: has_idle_avx512)
    library, before = products.for_this_processor(torch), torch.backends.mkldnn.matmul.fp32_precision
    left, right = torch.randn(2, 2, 256, 256)
    exact = (left.double() @ right.double()).float()
    torch.testing.assert_close(library.bmm(left, right, out=torch.empty_like(left)), exact, atol=2e-4, rtol=0)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        library.mm(left[0], right[0, 1:])
    assert torch.backends.mkldnn.matmul.fp32_precision == before
    assert library.cat is torch.cat


def test_every_default_model_is_marked_as_built_in(algorithm):
    model = fit(small(algorithm), task_for(algorithm), fast_dev_run=True)
    assert not {type(layer) for layer in model.modules() if not is_built_in(layer)}


@pytest.mark.parametrize("base", [MLP, nn.Sequential])
def test_a_subclass_is_not_built_in_whatever_its_module_is_called(base):
    arguments = (2, [3], nn.GELU) if base is MLP else ()
    assert is_built_in(base(*arguments))
    assert not is_built_in(type("Own", (base,), {"__module__": base.__module__})(*arguments))


def test_built_in_layers_train_during_their_own_update_alone():
    seen = set()

    class Watched(SAC):
        def critic_loss(self, *inputs):
            networks = self.networks.critics, self.policy
            seen.add(tuple(frozenset(layer.training for layer in network.modules()) for network in networks))
            return super().critic_loss(*inputs)

    model = fit(small(Watched, total_timesteps=24), task_for(SAC))
    assert seen == {(frozenset([True]), frozenset([False]))}
    assert not any(layer.training for layer in model.modules())


def test_a_frozen_batch_norm_keeps_evaluating():
    network = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2).requires_grad_(False)).eval()
    with TrainingMode([network]):
        assert [layer.training for layer in network.modules()] == [True, True, False]


COUNT_FAULTS = """
import resource, runpy, sys

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [bytearray(100_000) for _ in range(200)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with runpy.run_path(sys.argv[1])["keeping_freed_memory"]():
    faults()
    print(faults())
print(faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators are left alone.")
def test_freed_memory_is_kept_only_until_the_end():
    output = subprocess.check_output([sys.executable, "-c", COUNT_FAULTS, allocator.__file__], timeout=60)
    inside, after = map(int, output.split())
    assert 10 * inside < after
