"""Where frames go, one at a time: into a video file or a window."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.outputs import output_format
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.extras import import_extra

type Screen = Callable[[NDArray[np.uint8]], None]

SUFFIXES = (".mp4", ".gif")
MAX_GIF_FPS = 50
"""Browsers slow a faster GIF down."""
PREVIEW_FPS, PREVIEW_SECONDS, PREVIEW_SIDE = 20, 20, 320


class WindowClosed(Exception):
    """The user has seen enough."""


def ffmpeg() -> list[str]:
    """The start of a command line."""
    return [import_extra("imageio_ffmpeg").get_ffmpeg_exe(), "-y", "-loglevel", "error"]


@contextmanager
def video_file(path: str | os.PathLike[str], fps: float) -> Iterator[Screen]:
    """Frames stream to FFmpeg. The file appears when the block ends without an error."""
    if output_format(path, SUFFIXES) == ".gif":
        # A palette for each frame, since one for all would have to wait for the last.
        palette = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"
        encoding = ["-vf", f"fps={min(fps, MAX_GIF_FPS)},{palette}", "-f", "gif"]
        encoding += ["-gifflags", "0"]  # its search for unchanged pixels goes wrong when the palette changes
    else:  # what browsers play, which needs even sides
        encoding = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-c:v", "libx264", "-preset", "veryfast"]
        encoding += ["-pix_fmt", "yuv420p", "-movflags", "+faststart", "-f", "mp4"]
    command, process, size = ffmpeg(), None, ""

    def show(frame: NDArray[np.uint8]) -> None:
        nonlocal process, size
        if process is None:
            size = _size(frame)
            source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", str(fps), "-i", "-"]
            # In a session of its own, it outlives the Ctrl-C that asks a run to save and stop.
            line = [*command, *source, *encoding, f"file:{partial}"]
            process = subprocess.Popen(line, stdin=subprocess.PIPE, stderr=log, start_new_session=True)
        if _size(frame) != size:
            raise InputError(f"The pictures change size from {size} to {_size(frame)}, which a video cannot.")
        assert process.stdin is not None
        process.stdin.write(frame.tobytes())

    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        partial = Path(scratch, "video")
        try:
            yield show
        except BrokenPipeError:
            if process is None or not _finish(process):  # the pipe was not FFmpeg's
                raise
        finally:
            failed = process is not None and _finish(process)
        if failed:
            log.seek(0)
            raise InputError(f"FFmpeg cannot write {path}: {log.read().decode(errors='replace').strip()[-600:]}")
        write_whole(path, partial.read_bytes())


def _finish(process: subprocess.Popen[bytes]) -> int:
    assert process.stdin is not None
    with suppress(BrokenPipeError):
        process.stdin.close()
    return process.wait()


def _size(frame: NDArray[np.uint8]) -> str:
    return f"{frame.shape[1]}x{frame.shape[0]}"


def preview(path: Path) -> bytes:
    """The start of a video, as a small GIF."""
    scale = f"scale='min(iw,{PREVIEW_SIDE})':'min(ih,{PREVIEW_SIDE})':force_original_aspect_ratio=decrease"
    filters = f"fps='min(source_fps,{PREVIEW_FPS})':eof_action=pass,{scale},"
    filters += "split[a][b];[a]palettegen[p];[b][p]paletteuse=dither=none"
    line = [*ffmpeg(), "-t", str(PREVIEW_SECONDS), "-i", f"file:{path}", "-vf", filters, "-f", "gif", "-"]
    result = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
    if result.returncode:
        raise InputError(f"FFmpeg cannot read {path}: {result.stderr.decode(errors='replace').strip()[-600:]}")
    return result.stdout


@contextmanager
def window(title: str, fps: float) -> Iterator[Screen]:
    """Frames are shown at their own pace. Closing the window, or Escape, raises `WindowClosed`."""
    pygame = import_extra("pygame")
    clock = pygame.time.Clock()

    def show(frame: NDArray[np.uint8]) -> None:
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        surface: Any = pygame.display.get_surface()
        if surface is None or surface.get_size() != picture.get_size():
            surface = pygame.display.set_mode(picture.get_size())
            pygame.display.set_caption(title)
        surface.blit(picture, (0, 0))
        pygame.display.flip()
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                raise WindowClosed
        clock.tick(fps)

    try:
        pygame.display.init()
    except pygame.error as error:
        raise no_window(str(error)) from error
    try:
        if pygame.display.get_driver() in ("offscreen", "dummy") and "SDL_VIDEODRIVER" not in os.environ:
            raise no_window("the display does not answer")
        yield show
    finally:
        pygame.display.quit()


def no_window(cause: str) -> InputError:
    return InputError(f"No window can be opened: {cause}. Record the episodes with --output, as .mp4 or .gif.")
