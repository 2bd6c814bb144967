"""Optional packages, and what to do about one that is missing."""

import sys
from importlib import import_module
from typing import Any

from lit_rl_datamodules.checks import InputError

EXTRAS = {
    "agents": ("mpe2", "pettingzoo"),
    "atari": ("ale_py", "cv2"),
    "box2d": ("Box2D",),
    "minari": ("minari",),
    "mujoco": ("mujoco",),
    "onnx": ("onnx", "onnx_ir", "onnxruntime", "onnxscript"),
    "postgres": ("psycopg",),
    "video": ("imageio_ffmpeg", "pygame"),
}
"""The top-level modules that each of lit_rl's extras installs."""
ONLY_FOR_3_14 = ("ale_py", "onnxruntime")
"""The modules that have no build for a later Python than 3.14."""


def advice(error: BaseException | None) -> str:
    """A sentence on how to get the module for whose lack `error` was raised, or nothing if no extra has it."""
    while error and not isinstance(error, ImportError):
        error = error.__cause__
    module = (getattr(error, "name", None) or "").partition(".")[0]
    if not (extra := next((name for name, modules in EXTRAS.items() if module in modules), None)):
        return ""
    if module in ONLY_FOR_3_14 and sys.version_info >= (3, 15):
        return f"This needs Python 3.14 and the extra `{extra}`, because {module} has no build for a later Python."
    return f"This needs the extra `{extra}`: in lit_rl's folder, run `pip install '.[{extra}]'`."


def import_extra(module: str) -> Any:
    """Import a module that comes with one of lit_rl's extras."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"{module} cannot be imported: {error}. {advice(error)}".rstrip()) from error
