"""Which runs are seeds of one experiment, and what to call each experiment."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lit_rl.curves.runs import Run, find_runs, read_run
from lit_rl.runs.outputs import PathLike
from lit_rl_datamodules import InputError

_OF_THE_ENV = ("data.env_kwargs", "data.eval_env", "data.wrappers", "data.train_wrappers")
"""A label shows these even where the algorithm alone would tell two groups apart."""


class Group(NamedTuple):
    """Runs in one environment that are drawn as one curve."""

    label: str
    runs: list[Run]


def read_groups(folders: Sequence[PathLike], labels: Sequence[str] | None) -> list[Group]:
    """The runs under `folders`, by their settings or by the label of the folder in which each was found."""
    if not folders:
        raise InputError("Name at least one folder of runs.")
    if labels is not None and len(labels) != len(folders):
        raise InputError(f"Give one label for each folder. There are {len(labels)} labels and {len(folders)} folders.")
    found = {}
    for index, folder in enumerate(folders):
        for file in find_runs(folder):
            found[file.resolve()] = file, labels[index] if labels else ""  # a run that is named twice counts once
    runs = [(label, read_run(file)) for file, label in found.values()]
    keys = [(label, run.env) if labels else run.settings for label, run in runs]
    by_first: dict[int, Group] = {}  # settings cannot be hashed, so the place of a group's first run stands for them
    for key, (label, run) in zip(keys, runs, strict=True):
        by_first.setdefault(keys.index(key), Group(label, [])).runs.append(run)
    groups = list(by_first.values())
    if not labels:
        groups = [Group(_label(group.runs[0], [other.runs[0] for other in groups]), group.runs) for group in groups]
    for group in groups:
        _check(group)
    return groups


def _label(run: Run, everyone: Sequence[Run]) -> str:
    """The algorithm, and the settings that differ among its groups in this environment."""
    own = run.settings
    if "folder" in own:
        return str(own["folder"])
    rivals = [other for other in everyone if other.env == run.env and "folder" not in other.settings]
    alike = [other for other in rivals if other.settings.get("model") == own.get("model")]
    names = dict.fromkeys([*_differing(alike), *(name for name in _differing(rivals) if name.startswith(_OF_THE_ENV))])
    # What a group leaves unset goes unsaid, unless that would leave it without a description.
    shown = [name for name in names if name in own] or [name for name in names if name.count(".") < 2][:1]
    short = {name: name.split(".", 1)[-1] for name in names}
    uses = Counter(short.values())
    parts = [f"{short[name] if uses[short[name]] == 1 else name}={_text(own.get(name))}" for name in shown]
    return ", ".join([str(own.get("model", "run")), *parts])


def _differing(runs: Sequence[Run]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return [name for name in names if any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)]


def _text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _check(group: Group) -> None:
    """Warn where the interval would not mean what it seems to."""
    if names := [name for name in _differing(group.runs) if name != "folder"]:
        warnings.warn(f"The runs of {group.label!r} differ in {', '.join(names)}.", stacklevel=2)
        return
    for seed, count in Counter(run.seed for run in group.runs if run.seed is not None).items():
        if count > 1:
            twins = folders_of(run for run in group.runs if run.seed == seed)
            warnings.warn(f"{twins} share the seed {seed}, so their interval is too narrow.", stacklevel=2)


def folders_of(runs: Iterable[Run]) -> str:
    return ", ".join(str(run.folder) for run in runs)
