"""These tests need a second device, which `--device` names. `test_devices.py` and `.ci/gpu` run them."""

from typing import NamedTuple

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy


class Device(NamedTuple):
    name: str
    """As `to` takes it."""
    flags: tuple[str, ...]
    """That choose it on the command line."""
    has_float64: bool

    @property
    def type(self):
        return torch.device(self.name).type

    @property
    def trainer(self):
        """The keywords that choose it for a Trainer."""
        if self.type != "simulated":
            return {"accelerator": self.type, "devices": 1}
        import simulated

        return {"accelerator": simulated.Accelerator(), "strategy": SingleDeviceStrategy(self.name)}


@pytest.fixture
def device(request, monkeypatch):
    kind = request.config.getoption("device")
    if not kind.startswith("simulated"):
        return Device(f"{kind}:0", (f"--trainer.accelerator={kind}", "--trainer.devices=1"), kind != "mps")
    import simulated

    monkeypatch.setattr(simulated.backend, "like_mps", kind == "simulated-mps")
    name = str(simulated.DEVICE)
    strategy = f"{{class_path: SingleDeviceStrategy, init_args: {{device: '{name}'}}}}"
    flags = "--trainer.accelerator={class_path: simulated.Accelerator}", f"--trainer.strategy={strategy}"
    return Device(name, flags, kind == "simulated")
