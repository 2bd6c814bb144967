"""The files that commands write. A path is checked before the work that it would waste."""

import csv
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.cells import as_cell
from lit_rl_datamodules.support.paths import local_path

type PathLike = str | os.PathLike[str]

PICTURES = (".png", ".pdf", ".svg", ".jpg", ".jpeg")


def output_format(path: PathLike, suffixes: Collection[str], name: str = "The output") -> str:
    """The one of `suffixes` that a file or URL ends in. A file that cannot be written is refused."""
    if (suffix := PurePath(path).suffix.lower()) not in suffixes:
        raise InputError(f"{name} must end in {' or '.join(suffixes)}, which {path} does not.")
    check_writable(path)
    return suffix


def write_table(path: PathLike, rows: Sequence[Mapping[str, Any]]) -> None:
    """A CSV file with a column for each key of any row."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*dict.fromkeys(key for row in rows for key in row)])
        writer.writeheader()
        writer.writerows({key: as_cell(value) for key, value in row.items()} for row in rows)


def check_writable(path: PathLike) -> None:
    if target := local_path(path):
        if target.is_dir():
            raise InputError(f"The output {path} is a folder.")
        folder = next(parent for parent in target.parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"{path} cannot be written, because {folder} is not a folder that takes new files.")
