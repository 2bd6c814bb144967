"""The simulated device refuses what it is meant to, or the other tests would show nothing."""

import pytest
import torch

pytestmark = pytest.mark.skipif("'simulated' not in config.getoption('device')", reason="the device is real")


def test_it_computes_with_gradients(device):
    values = torch.tensor([1.0, 2.0], device=device.name, requires_grad=True)
    (values * values * torch.tensor(3.0)).sum().backward()
    assert (values.grad.device.type, values.grad.tolist()) == (device.type, [6, 12])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.cat([torch.ones(2), there]),
        lambda there: torch.zeros(()).add_(there.sum()),
        lambda there: torch.ones(2)[there.long()],
        lambda there: there.numpy(),
        lambda there: there.normal_(generator=torch.Generator()),
    ],
)
def test_it_refuses_what_a_gpu_does(mistake, device):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(torch.ones(2, device=device.name))


def test_float64_is_refused_in_one_mode(device):
    doubles = torch.ones(2, dtype=torch.float64)
    if device.has_float64:
        assert doubles.to(device.name).sum().item() == 2
    else:
        with pytest.raises(TypeError, match="float64"):
            doubles.to(device.name)
