"""How a command ends on a user's mistake."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.utilities.exceptions import MisconfigurationException

from lit_rl_datamodules import InputError

_ABOUT_FILES = (
    *(errno.EACCES, errno.EDQUOT, errno.EEXIST, errno.EFBIG),
    *(errno.EISDIR, errno.ENOSPC, errno.ENOTDIR, errno.EROFS),
)


@contextmanager
def as_message() -> Iterator[None]:
    """End in words, without a traceback."""
    try:
        yield
    except (InputError, MisconfigurationException, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _ABOUT_FILES:
            raise
        sys.exit(f"lit-rl: error: {error}")
