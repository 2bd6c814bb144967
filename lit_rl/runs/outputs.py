"""The check of a path that a command is to write, made before the work that it would waste."""

import os
from collections.abc import Collection
from pathlib import PurePath

from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.paths import local_path

type PathLike = str | os.PathLike[str]

PICTURES = (".png", ".pdf", ".svg", ".jpg", ".jpeg")


def output_format(path: PathLike, suffixes: Collection[str], name: str = "The output") -> str:
    """The one of `suffixes` that a file or URL ends in. A file that cannot be written is refused."""
    if (suffix := PurePath(path).suffix.lower()) not in suffixes:
        raise InputError(f"{name} must end in {' or '.join(suffixes)}, which {path} does not.")
    check_writable(path)
    return suffix


def check_writable(path: PathLike) -> None:
    if target := local_path(path):
        if target.is_dir():
            raise InputError(f"The output {path} is a folder.")
        folder = next(parent for parent in target.parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"{path} cannot be written, because {folder} is not a folder that takes new files.")
