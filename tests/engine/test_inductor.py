"""The private names of PyTorch's compiler still mean what `inductor.py` takes them to mean."""

import gc
import weakref

import pytest
import torch
from torch import nn

from lit_rl.engine.compile import generated, inductor, planned
from lit_rl.engine.compile.compiler import Compiler


def test_gradients_trace_and_a_failure_to_trace_is_recognised():
    weight = torch.ones(1, requires_grad=True)
    slope = torch.compile(lambda: torch.autograd.grad((3 * weight).sum(), weight), fullgraph=True, backend="eager")
    assert inductor.tracing(slope, pure=False)()[0] == 3
    with pytest.raises(inductor.compile_error()):
        torch.compile(lambda x: 1 if x > 0 else 2, fullgraph=True, backend="eager")(weight)


def test_a_pure_function_may_not_change_a_python_object():
    seen = []
    noting = torch.compile(lambda x: seen.append(x + 1), fullgraph=True, backend="eager")
    with pytest.raises((inductor.compile_error(), RuntimeError)):
        inductor.tracing(noting, pure=True)(torch.ones(1))
    assert not seen


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.total = torch.randn(32, 32), torch.randn(32, 32), torch.zeros(32)

    def step(self, rows):
        result = ((rows @ self.first).relu() @ self.second).sin()
        self.total += result.sum(0)
        return result


def recording(monkeypatch, module, name):
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: results.append(function(*args)) or results[-1])
    return results


def test_generated_code_is_built_here_and_runs_from_its_plan(monkeypatch):
    """Inductor takes over without a word where this fails, so only this test shows that the speed is lost."""
    loaded, plans = recording(monkeypatch, generated, "load"), recording(monkeypatch, planned, "plan")
    compiled, plain, batches = Accumulator(), Accumulator(), torch.randn(4, 40, 32)
    plain.first, plain.second = compiled.first, compiled.second
    step = Compiler(True, 0, torch.device("cpu")).wrap(compiled.step)
    results = [step(rows.clone()) for rows in batches]  # A later call must not overwrite an earlier result.
    torch.testing.assert_close(results, [plain.step(rows) for rows in batches], atol=1e-3, rtol=0)
    torch.testing.assert_close(compiled.total, plain.total, atol=1e-2, rtol=0)
    assert len(loaded) == 1
    assert [callable(plan) for plan in plans] == [True]

    product = (compiled.total * torch.ones(32, requires_grad=True)).sum()
    step(batches[0].clone())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()

    kept = weakref.ref(plans.pop())
    del step
    gc.collect()
    assert kept() is None
