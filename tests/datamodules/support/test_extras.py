"""A missing optional package is answered with the way to get it."""

import sys
import tomllib

import pytest

from helpers import ROOT, fit, task
from lit_rl import InputError
from lit_rl_datamodules.support import extras


def test_each_named_extra_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert set(extras.EXTRAS) == project["optional-dependencies"].keys() - {"test", "dev", "benchmark"}


@pytest.mark.parametrize(
    ("version", "module", "advice"),
    [
        ((3, 14), "onnxruntime", r"pip install '.\[onnx\]'"),
        ((3, 15), "onnxruntime", "needs Python 3.14 and the extra `onnx`"),
        ((3, 15), "pygame", r"pip install '.\[video\]'"),
    ],
)
def test_the_advice_depends_on_the_python(version, module, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys, "version_info", version)
    with pytest.raises(InputError, match=advice):
        extras.import_extra(module)


def test_an_environment_names_the_extra_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(InputError, match="the extra `atari`"):
        fit(data=task("ale_py:ALE/Pong-v5"))
