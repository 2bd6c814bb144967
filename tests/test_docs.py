"""The manual is true: its code and commands run, its links resolve, and its defaults are the product's."""

import ast
import importlib
import importlib.util
import inspect
import re
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
from torch import nn

import lit_rl
from helpers import fit, small, task
from lit_rl.cli import main
from manual import DOCS, PAGES, ROOT, anchors, blocks, importable, links, name_of, quoted, rows, shortened
from manual_files import supply

NOT_RUN = {
    "pip": "it would change the environment under test",
    "pytest": "it is this suite",
    "ruff": ".ci/run runs it",
    "mypy": ".ci/run runs it",
    "lint-imports": ".ci/run runs it",
    ".ci/run": "it runs this suite",
    "torchrun": "it needs a second machine",
}
"""How the commands begin that cannot run here, and why. Any other must be `lit-rl`."""
RUN_ELSEWHERE = {"docs/guides/plugin.md": "test_guides.py runs its commands once the plugin is installed"}
NEEDS = {"onnxruntime": r"onnxruntime|\.onnx\b", "ale_py": r"ale_py|atari\.yaml", "stable_baselines3": r"agent\.zip"}
"""The libraries that may be absent, as the first two are on Python 3.15, and how to tell the examples that use them."""

SHORT = {"total_timesteps": 1010, "total_instances": 64}
"""What a total of `100_000` becomes. It is just past the off-policy warm-up. Other totals run as written."""
SB3 = DOCS / "from_sb3.md"
SHARED_WITH_SB3 = ("PPO", "DQN", "SAC", "TD3", "DDPG")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=name_of)


# Code and commands


def files():
    return {(path, path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


def lacking(text):
    return {name for name, sign in NEEDS.items() if re.search(sign, text) and not importlib.util.find_spec(name)}


def run_python(block, names):
    if lacking(block.text):
        return
    code = re.sub(rf"({'|'.join(SHORT)})=100_000\b", lambda match: f"{match[1]}={SHORT[match[1]]}", block.text)
    tree, before = ast.parse("\n" * block.line + code), files()  # so that a traceback has the page's own lines
    exec(compile(tree, block.page, "exec"), names)
    asserts = any(isinstance(node, ast.Assert) for node in ast.walk(tree))
    assert asserts or files() - before, "An example must assert something or leave a file behind."


def run_command(words):
    if any(f"{' '.join(words)} ".startswith(f"{start} ") for start in NOT_RUN) or lacking(" ".join(words)):
        return
    assert words[0] == "lit-rl", f"List `{words[0]}` in NOT_RUN, with the reason."
    supply(words)
    importlib.invalidate_caches()
    before = files()
    try:
        main(shortened(words))
    except SystemExit as stop:
        assert not stop.code, f"`{' '.join(words)}` failed: {stop.code}"
    else:
        assert words[1] != "fit" or any(path.suffix == ".ckpt" for path, _ in files() - before)


@each([page for page in PAGES if name_of(page) not in RUN_ELSEWHERE and blocks(page)])
def test_a_pages_code_and_commands_run(page, tmp_path, traced):
    """From top to bottom in one folder, as a reader would."""
    shutil.copytree(ROOT / "configs", "configs")
    names = {"__name__": "example"}
    with importable(tmp_path):
        for block in blocks(page):
            try:
                assert block.language not in ("", "py", "bash", "shell", "console"), "Mark it python, sh or text."
                if block.file:
                    block.write()
                    if block.language == "python":
                        importlib.import_module(".".join(block.file.with_suffix("").parts))
                elif block.language == "python":
                    run_python(block, names)
                elif block.language == "sh":
                    for words in block.commands():
                        run_command(words)
            except Exception as error:
                error.add_note(f"In the block at {name_of(page)}:{block.line}")
                raise
    if missing := lacking("".join(block.text for block in blocks(page))):
        pytest.skip(f"ran without the examples that need {' or '.join(sorted(missing))}")


# Links


@each(PAGES)
def test_links_resolve(page):
    broken = [(path, anchor) for path, anchor in links(page) if not path.exists() or anchor not in headings(path)]
    assert not broken


def headings(path):
    return {"", *(anchors(path) if path.suffix == ".md" else ())}


def test_the_readme_links_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert not [name_of(page) for page in PAGES[1:] if page not in linked]


@pytest.mark.parametrize("name", [*SHARED_WITH_SB3, "POMO"])
def test_an_algorithms_page_or_a_guide_links_its_configs(name):
    pages = DOCS / f"{name.lower()}.md", DOCS / "environments.md", *DOCS.glob("guides/*.md")
    linked = {path for page in pages for path, _ in links(page)}
    assert not set(ROOT.glob(f"configs/{name.lower()}/*.yaml")) - linked


# Defaults


def defaults(cls):
    return {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}


def stated(row, column):
    """A row's arguments, with their values in one column."""
    return dict(zip(quoted(row["Argument"]), map(ast.literal_eval, quoted(row[column])), strict=True))


def task_of(name):
    return "CartPole-v1" if name in ("PPO", "DQN") else "Pendulum-v1"


def our_defaults(name):
    """With the values that a default of None stands for."""
    model, env = getattr(lit_rl, name)(), gym.make(task_of(name))
    model.build(env.observation_space, env.action_space)
    widths = [layer.out_features for layer in model.policy.modules() if isinstance(layer, nn.Linear)]
    return defaults(type(model)) | model.default_sizes | {"net_arch": widths[:-1], "num_envs": model.default_num_envs}


def differences(name, column):
    table = [row for row in rows(SB3, "Algorithm", "Argument", column) if name in row["Algorithm"].split(", ")]
    return {argument: value for row in table for argument, value in stated(row, column).items()}


@pytest.mark.parametrize("name", SHARED_WITH_SB3)
def test_the_stated_defaults_are_ours(name):
    claims = [differences(name, "lit_rl")]
    claims += [stated(row, "Default") for row in rows(DOCS / f"{name.lower()}.md", "Argument", "Default")]
    if name != "PPO":
        claims += [stated(row, name) for row in rows(DOCS / "off_policy.md", "Argument", name)]
    ours = our_defaults(name)
    for claim in claims:
        assert claim
        assert claim == {argument: ours[argument] for argument in claim}


@pytest.mark.parametrize("name", SHARED_WITH_SB3)
def test_the_differences_from_stable_baselines3_are_right_and_complete(name):
    cls = getattr(pytest.importorskip("stable_baselines3", reason="needs the extra `benchmark`"), name)
    model, ours = cls("MlpPolicy", task_of(name), device="cpu"), our_defaults(name)
    policy = model.policy
    theirs = defaults(type(policy)) | defaults(cls) | {"activation_fn": policy.activation_fn.__name__}
    theirs |= {"net_arch": policy.net_arch["pi"] if name == "PPO" else policy.net_arch, "num_envs": model.n_envs}
    theirs |= dict.fromkeys(("normalize_observations", "normalize_rewards", "double"), False)  # it has no such argument
    different = {key: theirs[key] for key in theirs.keys() & ours.keys() if theirs[key] != ours[key]}
    assert differences(name, "Stable-Baselines3") == different


def test_the_names_that_replace_policy_kwargs_exist():
    known = set().union(*(defaults(getattr(lit_rl, name)) for name in SHARED_WITH_SB3))
    for row in rows(SB3, "In `policy_kwargs`", "Keyword"):
        assert set(quoted(row["Keyword"])) <= known


def test_the_names_that_replace_its_logs_are_logged():
    named = set(
        re.findall(
            r"`((?:train|val)/\w+)`", " ".join(row["lit_rl"] for row in rows(SB3, "Stable-Baselines3", "lit_rl"))
        )
    )
    model = fit(small(), task(eval_episodes=1, env_kwargs={"max_episode_steps": 5}))
    assert {"train/return", "train/entropy"} < named <= model.trainer.callback_metrics.keys()
