"""The manual as data: its pages, code blocks, commands and tables, and a way to run them."""

import importlib
import re
import shlex
import sys
import textwrap
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

import lit_rl.algorithms
from lit_rl import DDPG, DQN, POMO, PPO, SAC, TD3

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
_SMALL = {
    PPO: "--model.n_steps=8 --model.n_epochs=3",
    POMO: "--model.batch_size=2",
    **dict.fromkeys((DQN, SAC, TD3, DDPG), "--model.learning_starts=8 --model.buffer_size=1000"),
}


class Block(NamedTuple):
    page: Path
    line: int
    """Of the opening fence."""
    language: str
    text: str

    @property
    def file(self):
        """A block that begins with a comment such as `# aisle.py` is that file."""
        named = re.match(r"# ([\w/]+\.(?:py|yaml))\n", self.text)
        return named and Path(named[1])

    def write(self):
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(self.text, encoding="utf-8")
        importlib.invalidate_caches()

    def commands(self):
        """The words of each command in a shell block."""
        found = []
        for line in self.text.replace("\\\n", " ").splitlines():
            found.append([])
            for word in shlex.split(line, comments=True):
                if word in ("&&", "|"):
                    found.append([])
                else:
                    found[-1].append(word)
        return [words for words in found if words]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(page, text.count("\n", 0, match.start()) + 1, match[2], textwrap.dedent(match[3]))
        for match in _FENCE.finditer(text)
    ]


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each relative link."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = [target.partition("#") for target in targets if not re.match(r"\w+:", target)]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """The anchors that GitHub gives the headings."""
    found = []
    for title in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        found.append(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"))
    return {f"{slug}-{before}" if (before := found[:at].count(slug)) else slug for at, slug in enumerate(found)}


def rows(page, *columns):
    """The rows, as dicts, of the tables that have these columns."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if set(columns) <= set(header):
            found += [dict(zip(header, row, strict=True)) for row in body]
    assert found, f"{name_of(page)} has no table with the columns {columns}."
    return found


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def module_of(guide):
    """Write a guide's Python file into the working folder, and import it."""
    (block,) = (block for block in blocks(DOCS / "guides" / f"{guide}.md") if block.file and block.language == "python")
    block.write()
    return importlib.import_module(block.file.stem)


@contextmanager
def importable(folder):
    """Import from `folder`, and forget those modules afterwards, since other tests use the same names."""
    before = set(sys.modules)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        try:
            yield
        finally:
            own = {path.stem for path in folder.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}
            for name in set(sys.modules) - before:
                if name.partition(".")[0] in own:
                    del sys.modules[name]


def _algorithm(words):
    """The class that a `fit` command trains, if it is one of lit_rl's."""
    flags = dict(pairwise(words))
    if "--model" in flags:
        return getattr(lit_rl.algorithms, flags["--model"], None)
    if "--config" in flags:
        model = yaml.safe_load(Path(flags["--config"]).read_bytes()).get("model", "")
        return getattr(lit_rl.algorithms, model if isinstance(model, str) else model.get("class_path", ""), None)
    source = flags.get("--ckpt_path") or flags.get("--init_from")
    return source and type(lit_rl.load(source))


def shortened(words):
    """The arguments of a `lit-rl` command, with flags that end it after a few steps. Later flags win."""
    if any(word.endswith("help") for word in words):
        return words[1:]
    episodes = "--data.eval_episodes=2 --data.eval_max_steps=30 --trainer.accelerator=cpu"
    more = {"validate": episodes, "test": episodes, "tune": "--trials=2", "record": "--episodes=1"}.get(words[1], "")
    if words[1] == "sweep":
        more = f"--trials=1 --seeds=1 --jobs=1 --model.total_timesteps=1 {_SMALL[PPO]} {episodes}"
    if words[1] == "fit":
        sizes = _SMALL.get(_algorithm(words), "")
        more = f"--trainer.max_steps=3 --model.compile=false {sizes} {episodes}"
        more += " --data.num_envs=2" * ("BC" not in words)
    elif words[1] == "solve":
        more = "--iterations=2"
    return words[1:] + more.split()
