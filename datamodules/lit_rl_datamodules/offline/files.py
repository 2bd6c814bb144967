"""Files of recorded steps: `.npz` with one row a step, and Minari's datasets."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Leaf, Space, describe, leaves, restore
from lit_rl_datamodules.support.extras import import_extra
from lit_rl_datamodules.support.memory import check_fits

type Arrays = dict[str, NDArray[Any]]

MINARI = "minari:"
SPACES = "spaces"
"""The entry in which a recording describes its observation and action spaces, as JSON text."""


class Recording(NamedTuple):
    arrays: Arrays
    spaces: tuple[Space, Space] | None


def key_of(field: str, leaf: Leaf) -> str:
    """The name of one array of a field, such as `observations`, or `observations/goal` for a part of a Dict."""
    return "/".join([field, *map(str, leaf.path)])


def has_next(arrays: Arrays) -> bool:
    """Whether the next observations are recorded, and not only implied by the next row."""
    return any(key.startswith("next_observations") for key in arrays)


def read(source: str | os.PathLike[str]) -> Recording:
    """From a path, or from `minari:` and a dataset's id."""
    if (name := os.fspath(source)).startswith(MINARI):
        return _from_minari(name.removeprefix(MINARI))
    try:
        with zipfile.ZipFile(name) as archive:
            check_fits(sum(member.file_size for member in archive.infolist()), name, "Use fewer steps")
        with np.load(name, allow_pickle=False) as file:
            arrays = dict(file)
        if SPACES not in arrays:
            return Recording(arrays, None)
        observation_space, action_space = map(restore, json.loads(str(arrays.pop(SPACES))))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{name} cannot be opened: {error.strerror}.") from None
    except (ValueError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{name} is no .npz file of plain arrays: {error}") from None
    return Recording(arrays, (observation_space, action_space))


def write(path: str | os.PathLike[str], arrays: Mapping[str, NDArray[Any]], spaces: tuple[Space, Space]) -> None:
    """Replace the file only once all is written."""
    (target := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    named: dict[str, Any] = {**arrays, SPACES: np.array(json.dumps([*map(describe, spaces)]))}
    with (partial := target.with_name(f"{target.name}.partial")).open("wb") as file:
        np.savez(file, **named)
    partial.replace(target)


def _from_minari(name: str) -> Recording:
    try:
        dataset = import_extra("minari").load_dataset(name)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"Minari cannot load {name}: {error}") from error
    arrays: Arrays = {}
    row = 0
    for episode in dataset.iterate_episodes():
        parts = {field: getattr(episode, field) for field in ("rewards", "terminations", "truncations")}
        parts |= {key_of("actions", leaf): leaf.of(episode.actions) for leaf in leaves(dataset.action_space)}
        for leaf in leaves(dataset.observation_space):
            seen = np.asarray(leaf.of(episode.observations))
            parts |= {key_of("observations", leaf): seen[:-1], key_of("next_observations", leaf): seen[1:]}
        for key, values in parts.items():
            if key not in arrays:
                arrays[key] = np.empty((dataset.total_steps, *np.shape(values)[1:]), np.asarray(values).dtype)
            arrays[key][row : row + len(values)] = values
        row += len(episode.rewards)
        arrays["truncations"][row - 1] |= not arrays["terminations"][row - 1]
    return Recording(arrays, (dataset.observation_space, dataset.action_space))
