"""One live process for each run folder."""

import errno
import sys
from contextlib import ExitStack

from lit_rl.callbacks.safe_io import local_path
from lit_rl.run_files import read_status
from lit_rl_datamodules import InputError


def claim(folder: str) -> ExitStack:
    """Keep other processes out of a local folder until the result is closed, or this process ends in any way."""
    with ExitStack() as held:
        if sys.platform != "win32" and (path := local_path(folder)):
            import fcntl

            path.mkdir(parents=True, exist_ok=True)
            file = held.enter_context((path / ".lock").open("ab"))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike `flock`'s, a child does not inherit it
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):  # any other means a file system without locks
                    raise InputError(
                        f"{_owner(folder)} is training in {folder}. Stop it, or use another folder."
                    ) from None
        return held.pop_all()


def _owner(folder: str) -> str:
    status = read_status(folder)
    return f"Process {status['pid']} on {status['host']}" if status and status["state"] == "training" else "A process"
