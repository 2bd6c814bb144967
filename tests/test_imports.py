"""The packages depend on each other in one direction, and on nothing that a user does not get with them."""

import ast
import re
import sys
import tomllib
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import gymnasium as gym
import pytest

from lit_rl_datamodules.support.names import load_plugins

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
FOLDERS = {Path(path).name: ROOT / path for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]}
MAY_IMPORT = {"lit_rl": {"lit_rl_datamodules"}, "lit_rl_datamodules": set(), "lit_rl_envs": {"lit_rl_datamodules"}}
PEERS = {"stable_baselines3", "sb3_contrib", "sbx", "rl4co", "ortools", "jax", "torchrl", "tensordict"}
IMPORTED_AS = {"pyyaml": "yaml", "opencv_python_headless": "cv2"}
COME_WITH_OTHERS = {"PIL", "pygame"}
"""Matplotlib and Gymnasium's classic control require these."""


def imported_by(tree, package):
    """Every name that is imported anywhere in a module of `package`: in functions, for types, or from a string."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                source = resolve_name("." * level + (module or ""), package)
                yield from (f"{source}.{alias.name}" for alias in names)
            case ast.Call(ast.Name(called) | ast.Attribute(attr=called), [first, *_]):
                start = first.values[0] if isinstance(first, ast.JoinedStr) else first
                if called in ("import_module", "__import__") and isinstance(start, ast.Constant):
                    yield resolve_name(start.value, package).rstrip(".")


@cache
def modules(package):
    """Each module's tree and imports, by its name."""
    found, folder = {}, FOLDERS[package]
    for file in folder.rglob("*.py"):
        parts, tree = file.relative_to(folder.parent).with_suffix("").parts, ast.parse(file.read_bytes())
        found[".".join(parts).removesuffix(".__init__")] = tree, set(imported_by(tree, ".".join(parts[:-1])))
    assert found
    return found


def imports_of(package, roots):
    """The pairs of a module and a name that it imports from one of these top-level packages."""
    pairs = [(module, name) for module, (_, names) in modules(package).items() for name in names]
    return [(module, name) for module, name in pairs if name.partition(".")[0] in roots]


def test_every_form_of_import_is_seen():
    code = "import a.b\nfrom .. import c\ndef f():\n from .d import e\n importlib.import_module(f'g.{h}')"
    assert set(imported_by(ast.parse(code), "top.inner")) == {"a.b", "top.c", "top.inner.d.e", "g"}


def test_the_wheel_has_three_packages_and_their_roots_are_none():
    assert FOLDERS.keys() == MAY_IMPORT.keys()
    assert not [folder for folder in FOLDERS.values() if (folder.parent / "__init__.py").exists()]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    assert not imports_of(package, MAY_IMPORT.keys() - MAY_IMPORT[package] - {package})


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_the_benchmarks_peers_are_never_imported(package):
    assert not imports_of(package, PEERS)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_all_that_is_imported_is_a_dependency(package):
    """Which also rules out the checkout's own folders, such as `envs`, `benchmarks` and `tests`."""
    extras = PROJECT["project"]["optional-dependencies"]
    for_users = [line for name in extras.keys() - {"test", "dev", "benchmark"} for line in extras[name]]
    names = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in PROJECT["project"]["dependencies"] + for_users}
    known = {IMPORTED_AS.get(name, name) for name in names} | COME_WITH_OTHERS | {*sys.stdlib_module_names, *FOLDERS}
    roots = {name.partition(".")[0] for _, imported in modules(package).values() for name in imported}
    assert not imports_of(package, roots - known)


def test_networks_reach_no_algorithm_even_through_other_modules():
    own = modules("lit_rl")
    reached, waiting = set(), [module for module in own if module.startswith("lit_rl.networks")]
    while waiting:
        reached.add(module := waiting.pop())
        waiting += {name if name in own else name.rpartition(".")[0] for name in own[module][1]} & own.keys() - reached
    assert "lit_rl.networks.policy" in reached
    assert not [module for module in reached if module.startswith(("lit_rl.algorithm", "lit_rl.core", "lit_rl.engine"))]


def words_of(text):
    """`EnergyDispatch` and `energy_dispatch` both give " energy dispatch "."""
    return f" {' '.join(re.findall(r'[A-Z]+(?![a-z])|[A-Z]?[a-z]+', text)).lower()} "


@pytest.mark.parametrize("package", ["lit_rl", "lit_rl_datamodules"])
def test_no_bundled_task_is_named(package):
    """In no identifier, string or docstring. Gymnasium's own tasks may be named, though some are bundled too."""
    load_plugins()
    specs = gym.registry.values()
    tasks = {spec.name for spec in specs if spec.namespace == "lit_rl"} - {s.name for s in specs if not s.namespace}
    assert "TSP" in tasks
    tasks |= PROJECT["project"]["entry-points"]["lit_rl.objectives"].keys()
    for module, (tree, _) in modules(package).items():
        texts = {value for node in ast.walk(tree) for _, value in ast.iter_fields(node) if isinstance(value, str)}
        assert not [text for text in texts if "lit_rl_envs" in text or re.search(r"lit_rl/\w+-v\d", text)], module
        said = "|".join(map(words_of, texts))
        assert not [task for task in tasks if words_of(task) in said], module
