import gc
import logging
import os
import signal
from functools import cache

import pytest
from lightning import seed_everything
from lightning.fabric.utilities import registry

from helpers import ALGORITHMS, VARIANTS, slow
from lit_rl import DDPG
from lit_rl.engine.compile import allocator
from lit_rl.engine.compile.compiler import Compiler


def pytest_addoption(parser):
    kinds = ("simulated", "simulated-mps", "cuda", "mps")
    parser.addoption("--device", choices=kinds, help="Run tests/devices on this device. Without it they are left out.")
    parser.addoption("--variants", action="store_true", help="Run the shared tests on `VARIANTS`, not on `ALGORITHMS`.")


def pytest_generate_tests(metafunc):
    """A test that takes `algorithm`, and does not list its own, runs for each."""
    listed = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "algorithm" in metafunc.fixturenames and not any("algorithm" in names for names in listed):
        classes = VARIANTS if metafunc.config.getoption("variants") else ALGORITHMS
        cases = [slow(cls) if cls is DDPG else cls for cls in classes]  # it is TD3 with other defaults
        metafunc.parametrize("algorithm", cases, ids=lambda cls: cls.__name__)


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "devices" and not config.getoption("device") else None


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits one that is ignored
    if config.getoption("numprocesses", None):  # workers that each spin on every core are slower than one
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool of compilers imports PyTorch once more
    registry.entry_points = cache(registry.entry_points)  # or each Trainer reads every installed package's metadata
    allocator.KEPT_BYTES = 2**20  # growing the heap in full takes as long as a short run
    gc.set_threshold(100_000)  # tracing makes many objects, and the collector would search them again and again


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test runs seeded, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    seed_everything(0, verbose=False)
    os.environ.pop("MASTER_PORT", None)  # Lightning leaves the port of an earlier run on several ranks


@pytest.fixture(autouse=True)
def signal_handlers():
    """A test that leaves a handler behind fails itself, instead of whichever test comes next."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    yield
    assert {number: signal.signal(number, handler) for number, handler in before.items()} == before


@pytest.fixture
def traced(monkeypatch):
    """Compile with the backend that traces everything but generates no code, which is ten times as quick."""
    monkeypatch.setattr(Compiler, "backend", "aot_eager")


@pytest.fixture
def messages(caplog, monkeypatch):
    """What Lightning's logger says."""
    for name in ("lightning", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    caplog.set_level(logging.INFO)
    return caplog
