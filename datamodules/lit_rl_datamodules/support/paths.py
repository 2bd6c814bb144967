"""Paths on this machine, and URLs."""

import os
from pathlib import Path

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem, make_path_posix


def locate(path: str | os.PathLike[str]) -> tuple[AbstractFileSystem, str]:
    """The file system of a path or URL, and the path inside it. Only in a URL does `::` chain file systems."""
    text = os.fspath(path)
    found: tuple[AbstractFileSystem, str] = (
        fsspec.url_to_fs(text) if "://" in text else (LocalFileSystem(), make_path_posix(text))
    )
    return found


def local_path(path: str | os.PathLike[str]) -> Path | None:
    """The path on this machine, or None for a URL."""
    filesystem, inside = locate(path)
    return Path(inside) if isinstance(filesystem, LocalFileSystem) else None


def exists(path: str) -> bool:
    filesystem, inside = locate(path)
    return bool(filesystem.exists(inside))


def read_bytes(path: str) -> bytes:
    """The content of a file or URL. One that does not exist is empty."""
    filesystem, inside = locate(path)
    try:
        return bytes(filesystem.cat_file(inside))
    except FileNotFoundError:
        return b""
