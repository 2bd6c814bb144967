"""How a command reports warnings, and ends on a user's mistake."""

import errno
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.utilities.exceptions import MisconfigurationException

from lit_rl_datamodules import InputError

_ABOUT_FILES = (
    *(errno.EACCES, errno.EDQUOT, errno.EEXIST, errno.EFBIG),
    *(errno.EISDIR, errno.ENAMETOOLONG, errno.ENOSPC, errno.ENOTDIR, errno.EROFS),
)


@contextmanager
def as_message() -> Iterator[None]:
    """End the command with a message and no traceback, if the block fails by a user's mistake or a file's trouble."""
    try:
        yield
    except (InputError, MisconfigurationException, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _ABOUT_FILES:
            raise
        sys.exit("\n".join([f"lit-rl: error: {error}", *getattr(error, "__notes__", ())]))


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print each warning once when the block has ended, without its place in the source."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notes:
        yield
    for note in dict.fromkeys(str(note.message) for note in notes):
        print(f"lit-rl: {note}", file=sys.stderr)
