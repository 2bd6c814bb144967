"""One live process for each run folder."""

from contextlib import ExitStack

from filelock import FileLock, Timeout

from lit_rl.runs.status import read_status
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.paths import local_path


def claim(folder: str) -> ExitStack:
    """Keep other runs out of a local folder until the result is closed, or this process ends in any way."""
    held = ExitStack()
    if path := local_path(folder):
        path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(path / ".lock", blocking=False, thread_local=False))
        except Timeout:
            raise InputError(f"{_owner(folder)} is training in {folder}. Stop it, or use another folder.") from None
        except OSError:
            pass  # the file system has no locks, or it takes no files, which the first write will report
    return held


def _owner(folder: str) -> str:
    status = read_status(folder)
    return f"Process {status['pid']} on {status['host']}" if status and status["state"] == "training" else "A process"
