"""Which buffers of a generated function are made once."""

import ast

import pytest
import torch

from lit_rl.engine.compile import planned

SOURCE = """
def call(args):
    (given,) = args
    assert_size_stride(given, (4,), (1,))
    private = empty_strided_cpu((4,), (1,), torch.float32)
    cpp_fused_double(given, reinterpret_tensor(private, (4,), (1,), 0))
    reused = empty_strided_cpu((4,), (1,), torch.float32)
    cpp_fused_double(private, reused)
    del private
    alias = reused
    result = reinterpret_tensor(alias, (2, 2), (2, 1), 0)
    held = empty_strided_cpu((4,), (1,), torch.float32)
    unknown(held)
    return (result,)
"""


def plan(source, allocated):
    def allocate(size, stride, dtype):
        allocated.append(torch.empty_strided(size, stride, dtype=dtype))
        return allocated[-1]

    names = {"torch": torch, "empty_strided_cpu": allocate, "reinterpret_tensor": torch.as_strided, "unknown": id}
    return planned.plan(ast.parse(source).body[0], names | {"cpp_fused_double": lambda a, out: out.copy_(2 * a)})


@pytest.mark.parametrize(("room", "each_call"), [(16, 2), (15, 3)])
def test_only_buffers_that_cannot_leave_the_function_are_kept(room, each_call, monkeypatch):
    monkeypatch.setattr(planned, "MAX_KEPT_BYTES", room)
    call = plan(SOURCE, allocated := [])
    allocated.clear()
    results = [call([torch.full((4,), value)])[0] for value in (1.0, 2.0)]
    assert [result.tolist() for result in results] == [[[4, 4], [4, 4]], [[8, 8], [8, 8]]]
    assert len(allocated) == 2 * each_call


@pytest.mark.parametrize("line", ["if given.any(): pass", "private = given"])
def test_a_function_that_branches_or_reassigns_has_no_plan(line):
    assert plan(SOURCE.replace("del private", line), []) is None
