"""The manual's Python examples run, and the packages import each other in one direction only."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_saves(code):
    exec(code.replace("100_000", "2048").replace("configs/", f"{ROOT}/configs/"), {"__name__": "example"})
    assert list(Path().rglob("*.png" if "Solver" in code else "*.jsonl" if "tune(" in code else "*.ckpt"))


@pytest.mark.parametrize(
    ("folder", "forbidden"), [("lit_rl", "lit_rl_envs"), ("datamodules", "lit_rl|lit_rl_envs"), ("envs", "lit_rl")]
)
def test_imports_run_one_way(folder, forbidden):
    for file in (ROOT / folder).rglob("*.py"):
        assert not re.search(rf"^\s*(from|import) ({forbidden})\b", file.read_text(encoding="utf-8"), re.MULTILINE)
