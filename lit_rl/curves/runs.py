"""Finding and reading run folders."""

import inspect
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning import Trainer
from numpy.typing import NDArray

from lit_rl.runs.layout import AXES, CONFIG, EARLIER, METRICS, STATUS, Row, is_number, parse_row
from lit_rl.runs.outputs import PathLike
from lit_rl.runs.status import read_status
from lit_rl.runs.yaml_text import read_yaml
from lit_rl_datamodules import InputError

Array = NDArray[np.float64]

_INCIDENTAL = re.compile(
    r"seed_everything|run_dir|snapshot_every|best\..*|ckpt_path"
    r"|trainer\.(default_root_dir|logger(\..*)?|log_every_n_steps|enable_.*|profiler.*|(max|min)_(epochs|steps|time))"
    r"|trainer\.(accelerator|devices|num_nodes|precision|strategy)(\..*)?"  # `status.json` has what these came to
    r"|trainer\.callbacks\..*(dirpath|_dir|folder|filename)"
)
"""Settings that say where a run writes, what it shows or when it is cut short, and not how it learns."""


class Run(NamedTuple):
    """What one folder holds."""

    folder: Path
    rows: list[Row]
    settings: dict[str, Any]
    """Dotted names, without the seed and other incidental ones. A folder without a config has only its own name."""
    seed: int | None

    @property
    def env(self) -> str:
        return str(self.settings.get("data.env", ""))

    @property
    def names(self) -> set[str]:
        """The metrics that have a value."""
        return {name for row in self.rows for name, value in row.items() if is_number(value)} - set(AXES)

    def series(self, metric: str, axis: str) -> tuple[Array, Array]:
        """A metric's finite values and where on the axis they lie, in rising order."""
        points = {row[axis]: row[metric] for row in self.rows if is_number(row.get(metric))}
        x, y = np.array(sorted(points.items()), dtype=np.float64).reshape(-1, 2).T
        return x, y


def find_runs(place: PathLike) -> list[Path]:
    """The `metrics.jsonl` files at any depth under a folder, with `version_2` before `version_10`."""
    path = Path(place).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    found = (file for file in path.rglob(METRICS) if not _is_set_aside(file.parent, path))
    if not (files := [path] if path.is_file() else list(found)):
        raise InputError(f"There is no run in {path}: no folder in it has a {METRICS}.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _is_set_aside(folder: Path, named: Path) -> bool:
    """Whether a folder below the `named` one is an `earlier/N`, which holds an attempt that never saved."""
    return folder.relative_to(named).parent.name == EARLIER and (folder.parent.parent / STATUS).exists()


def read_run(file: Path) -> Run:
    config = _read_config(file.with_name(CONFIG))
    settings = _settings(config, read_status(str(file.parent)) or {}) if config else {"folder": str(file.parent)}
    return Run(file.parent, _read_rows(file), settings | _former(file.parent, config), config.get("seed_everything"))


def _former(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The values that a continued run has changed. One that only went on for longer is still the same experiment."""
    former, now = {}, _flatten(config, "")
    for file in sorted(folder.glob("config_until_[0-9]*.yaml")):
        steps = file.stem.rpartition("_")[2].lstrip("0")
        for name, value in _flatten(_read_config(file), "").items():
            if re.match(r"(model|data)\.(?!total_)", name) and value != now.get(name):
                former[f"{name} until {steps}"] = value
    return former


def _read_rows(file: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(file.read_bytes().splitlines(keepends=True), 1):
        if row := parse_row(line):
            rows.append(row)
        elif line.strip() and line.endswith((b"\n", b"\r")):  # a last line without an end is still being written
            shown = line.strip()[:60].decode(errors="replace")
            raise InputError(f"Line {number} of {file} is not a JSON object with {' and '.join(AXES)}: {shown!r}")
    return rows


def _read_config(file: Path) -> dict[str, Any]:
    config = read_yaml(file.read_bytes(), str(file)) if file.exists() else None
    return config if isinstance(config, dict) else {}


def _settings(config: dict[str, Any], status: dict[str, Any]) -> dict[str, Any]:
    """A run's settings, in a form that is the same from Python and from the command line, and after a stop."""
    defaults = {f"trainer.{name}": given.default for name, given in inspect.signature(Trainer).parameters.items()}
    settings = {
        name: value
        for name, value in _flatten(config, "").items()
        if value not in (None, defaults.get(name)) and not _INCIDENTAL.fullmatch(name)
    }
    if "model" in settings:
        settings["model"] = str(settings["model"]).rpartition(".")[2]
    if config.get("ckpt_path"):
        settings["continued"] = True
    return settings | {name: status[name] for name in ("accelerator", "ranks", "precision") if name in status}


def _flatten(value: Any, name: str) -> dict[str, Any]:
    """The leaves by dotted name, as flags would have them."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {name: value}
    leaves: dict[str, Any] = {}
    for key, item in value.items():
        leaves |= _flatten(item, name if key in ("class_path", "init_args") else f"{name}.{key}".removeprefix("."))
    return leaves
