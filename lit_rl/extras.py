"""Optional packages."""

from typing import Any

from lit_rl_datamodules import extras


def import_extra(module: str, extra: str) -> Any:
    return extras.import_extra(module)
