"""Reinforcement learning as PyTorch Lightning modules.

The names of `lit_rl.public` are imported on first use, so that `lit-rl --help` does not wait for PyTorch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from lit_rl.notices import drop_idle_lines

drop_idle_lines()  # at once, since a script may make its Trainer before it uses any of our names

if TYPE_CHECKING:
    from lit_rl.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if not name.startswith("_") and find_spec(f"lit_rl.{name}"):
            return import_module(f"lit_rl.{name}")
        if name == "__all__" or not name.startswith("_"):
            public = {key: value for key, value in vars(import_module("lit_rl.public")).items() if key[0] != "_"}
            globals().update(public, __all__=sorted(public))
        if name not in globals():
            raise AttributeError(f"module 'lit_rl' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
