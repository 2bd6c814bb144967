"""A task's evaluation environment, made so that it draws pictures, with or without a display."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.util import find_library
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules.adapters.factory import EnvFactory
from lit_rl_datamodules.adapters.local import LocalEnvs
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.support.arrays import on_host
from lit_rl_datamodules.tasks.gymnasium_env import TaskEnv, cannot_render

MODE = "rgb_array"
DEFAULT_FPS = 30


class Camera:
    """A new environment from a factory, to play in through `envs` and to draw with `frame`. Use it inside `drawing`.

    `seed` decides what its constructor draws, as for the first copy that evaluation makes.
    """

    def __init__(self, factory: EnvFactory, seed: int = 0) -> None:
        made = _make_drawing(factory, seed)
        self.name, self.envs = factory.name, factory.adapt(made, 1)
        self._env: Any = self.envs.envs[0] if isinstance(self.envs, LocalEnvs) else made
        self.fps = float(getattr(self._env, "metadata", {}).get("render_fps") or DEFAULT_FPS)
        inner = self._env.unwrapped
        if isinstance(inner, TaskEnv) and not inner.metadata["render_modes"]:
            raise cannot_render(inner.task)
        if getattr(inner, "render_mode", None) is None and not factory.ready:
            inner.render_mode = MODE  # most environments read it only when they draw

    def frame(self) -> NDArray[np.uint8]:
        """The present state as [H, W, 3] bytes."""
        try:
            picture = self._env.render()
        except NotImplementedError:
            picture = None
        except gym.error.DependencyNotInstalled as error:
            raise InputError(f"{self.name} cannot be drawn without the extra `video`: {error}") from error
        except Exception as error:
            if not hasattr(self._env.unwrapped, "mujoco_renderer"):
                raise
            raise InputError(
                f"MuJoCo cannot draw {self.name} with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')}: {error}. Without a "
                "display it needs EGL or OSMesa (on Debian, libegl1 or libosmesa6), and MUJOCO_GL=egl or osmesa."
            ) from error
        if picture is None:
            raise InputError(f"{self.name} draws no picture. It needs a `render` method and render_mode={MODE!r}.")
        frame = on_host(picture[0] if isinstance(self._env, gym.vector.VectorEnv) else picture, None)
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4):
            raise InputError(f"{self.name} must draw [H, W, 3] uint8 pictures, not {list(frame.shape)} {frame.dtype}.")
        return frame[..., :3]


def _make_drawing(factory: EnvFactory, seed: int) -> Any:
    try:
        return factory.make(1, seed, render_mode=MODE)
    except (InputError, TypeError) as error:
        if not isinstance(error.__cause__ or error, TypeError):  # so `render_mode` is not what it refused
            raise
    return factory.make(1, seed)


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")))


@contextmanager
def drawing() -> Iterator[None]:
    """Choose silent backends and, if there is no display, offscreen ones. The user's own variables stay."""
    # SDL would turn SIGTERM into an event that nobody reads.
    wanted = {"SDL_AUDIODRIVER": "dummy", "SDL_NO_SIGNAL_HANDLERS": "1", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if not has_display():
        wanted["SDL_VIDEODRIVER"] = "dummy"
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
        wanted |= next(({"MUJOCO_GL": name.lower()} for name in ("EGL", "OSMesa") if find_library(name)), {})
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
