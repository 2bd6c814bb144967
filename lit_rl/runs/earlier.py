"""What a folder already holds when a run starts in it. None of that is ever overwritten by another run."""

from contextlib import suppress
from itertools import count
from typing import Any

from lit_rl.checkpoints.format import Checkpoint
from lit_rl.runs.layout import BEST, CONFIG, EARLIER, LAST, METRICS, SNAPSHOTS, STATUS
from lit_rl.runs.status import read_status
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.paths import exists, local_path, locate, read_bytes

_WORK = (CONFIG, METRICS, LAST, BEST, SNAPSHOTS)
"""The files that show that a run has begun in a folder."""


class Earlier:
    """A folder as it is before this process writes to it."""

    def __init__(self, folder: str) -> None:
        self.folder, self.last = folder, f"{folder}/{LAST}"
        self.status_file = read_bytes(f"{folder}/{STATUS}")
        self.status: dict[str, Any] = {}
        with suppress(InputError):
            self.status = read_status(folder) or {}
        self._work = [name for name in _WORK if exists(f"{folder}/{name}")]

    @property
    def is_free(self) -> bool:
        """Whether it has nothing but, at most, the status of a run that never began."""
        return not self._work and bool(self.status or not self.status_file)

    def is_continued_by(self, ckpt_path: str | None, run: str | None, steps: int) -> bool:
        """Whether a model at `steps` of the run with the id `run` is the latest state of the folder's run."""
        own = self.status.get("run")
        if ckpt_path and same_file(ckpt_path, self.last):
            return None in (run, own) or run == own
        if run is None or run != own:
            return False
        if LAST in self._work:
            return steps >= Checkpoint.read(self.last).env_steps
        return not self.status.get("last") or steps >= self.status["env_steps"]

    def check_room(self, ckpt_path: str | None = None) -> None:
        """Refuse to start another run here, unless the one that the folder holds has never saved."""
        if LAST in self._work:
            if ckpt_path and same_file(ckpt_path, self.last):
                raise InputError(f"{self.last} is not of the run whose logs lie beside it. Use another folder.")
            intruder = f"{ckpt_path} is older or of another run" if ckpt_path else "a new one would overwrite it"
            raise InputError(
                f"{self.folder} already holds a run, and {intruder}. Use another folder, or continue that run with "
                f"`ckpt_path=run.last`, which is {self.last}, or with --run_dir."
            )
        has_result = self.status.get("state") == "completed" and BEST in self._work
        if self._work and (self.status.get("last") or has_result):
            raise InputError(
                f"{self.folder} already holds a run, which cannot continue without {LAST}, and a new one would "
                "overwrite its files. Use another folder, or delete this one."
            )

    def set_aside(self) -> None:
        """Move what a run left before its first save, or a config of the user's own, to a new `earlier/N`."""
        if self.is_free:
            return
        filesystem, inside = locate(self.folder)
        target = next(path for n in count(1) if not filesystem.exists(path := f"{inside}/{EARLIER}/{n}"))
        for name in (*self._work, "hparams.yaml", *([STATUS] if self.status_file else [])):
            # Files move one by one, since fsspec's `mv` reads brackets in a name as a pattern.
            for file in filesystem.find(f"{inside}/{name}"):
                moved = target + file.removeprefix(inside)
                filesystem.makedirs(moved.rpartition("/")[0], exist_ok=True)
                filesystem.cp_file(file, moved)
                if name != CONFIG:  # it stays until the run replaces it, since the command may need it again
                    filesystem.rm_file(file)
        self.status_file, self.status, self._work = b"", {}, []


def same_file(first: str, second: str) -> bool:
    here, there = local_path(first), local_path(second)
    return here.resolve() == there.resolve() if here and there else first == second
