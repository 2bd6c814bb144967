"""Copy the checkout into a folder in which it imports on Python 3.12 and PyTorch 2.11, which GPU machines may have.

Usage: python .ci/older/rewrite.py FOLDER. The copy needs no installing: put FOLDER on PYTHONPATH.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
REWRITES = [
    (rb"(?m)^( *except )([\w.]+(?:, [\w.]+)+):", rb"\1(\2):"),
    (rb"(\bmap\([\w.]+, .*), strict=True\)\)", rb"\1))"),
    (rb"with (\w+)\.set\(", rb"with __import__('lit_rl_backports').setting(\1, "),
]
"""`except` needs brackets, `map` has no `strict`, and a context variable's token is no context manager."""


def copy_sources(target: Path) -> None:
    for folder in (*PACKAGES, "benchmarks", "configs", "docs", "tests"):
        shutil.copytree(ROOT / folder, target / Path(folder).name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", target)
    shutil.copy(Path(__file__).with_name("backports.py"), target / "lit_rl_backports.py")


def lower_syntax(target: Path) -> None:
    """Postpone annotations, make the `REWRITES`, and load the backports before each package."""
    packages = [target / Path(package).name / "__init__.py" for package in PACKAGES]
    for line, files in (("import lit_rl_backports", packages), ("from __future__ import annotations", [target])):
        required = f"lint.isort.required-imports = ['{line}']"
        options = "--fix", "--quiet", "--isolated", "--no-cache", "--select=I002", "--target-version=py314"
        subprocess.run([sys.executable, "-m", "ruff", "check", *options, f"--config={required}", *files], check=True)
    for file in target.rglob("*.py"):
        for pattern, older in REWRITES:
            file.write_bytes(re.sub(pattern, older, file.read_bytes()))


def register_plugins(target: Path) -> None:
    """Write the metadata through which the bundled tasks are found."""
    project = PROJECT["project"]
    (folder := target / f"lit_rl-{project['version']}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: lit-rl\nVersion: {project['version']}\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))


if __name__ == "__main__":
    for step in (copy_sources, lower_syntax, register_plugins):
        step(Path(sys.argv[1]))
