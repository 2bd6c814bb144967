"""Runs `tests/devices` on the simulated device, which needs a process of its own."""

import subprocess
import sys

import pytest

from helpers import ROOT, slow

MAIN = "fit_resume or each_feature or test_predict or command_line or test_simulated"


@pytest.mark.parametrize(
    ("device", "selection"),
    [
        ("simulated-mps", MAIN),
        slow("simulated-mps", f"not ({MAIN} or double_precision)"),
        slow("simulated", "float64 or double_precision"),
    ],
    ids=["main", "others", "with-float64"],
)
def test_every_command_on_a_second_device(device, selection, tmp_path):
    """The mode without float64 is the stricter, so the other repeats only what float64 could change."""
    options = f"--device={device}", f"-k={selection}", f"--basetemp={tmp_path / 'runs'}", "-pno:cacheprovider", "-q"
    command = [sys.executable, "-m", "pytest", ROOT / "tests" / "devices", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
