"""What is needed of PettingZoo itself. It is imported only for an id that may be one of its own."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from lit_rl_datamodules.support.extras import import_extra

NAMESPACES = ("atari", "butterfly", "classic", "mpe", "sisl")
"""Those of the ids that come with PettingZoo, and with mpe2."""
_BOARD_GAMES = ("chess", "connect_four", "go", "rps", "tictactoe")
_HARMLESS_MODULES = ("mpe2.", "pettingzoo.utils.", *(f"pettingzoo.classic.{game}." for game in _BOARD_GAMES))


def base_classes() -> tuple[type, ...]:
    """Those of its environments. While it is not imported there can be none."""
    library = sys.modules.get("pettingzoo")
    return (library.AECEnv, library.ParallelEnv) if library else ()


def known_ids() -> list[str]:
    return [*library.aec_registry] if (library := sys.modules.get("pettingzoo")) else []


def has_agents(env: Any) -> bool:
    return isinstance(env, base_classes())


def is_in_turns(env: Any) -> bool:
    return isinstance(env, sys.modules["pettingzoo"].AECEnv)


def registered(name: str) -> Callable[..., Any] | None:
    """What makes the environment with this id in PettingZoo's registry, in its parallel form if it has one."""
    namespace = name.partition("/")[0] if "/" in name else None
    if namespace not in NAMESPACES and "pettingzoo" not in sys.modules:
        return None
    library = import_extra("pettingzoo")
    if namespace == "mpe" or (namespace is None and find_spec("mpe2")):
        import_extra("mpe2")  # which registers its ids
    for kind in ("parallel", "aec"):
        with suppress(library.env_registry.exceptions.PettingZooRegistryError):
            return partial(library.make, kind, library.spec(kind, name))
    return None


def not_replayable(env: Any) -> str | None:
    """The name of a layer of which it is not known that a seed and the moves decide its episode, if there is one."""
    while env is not None:
        own = vars(env)
        inner = own.get("aec_env", own.get("env"))
        inner = inner if has_agents(inner) else None
        # A wrapper shows the metadata of what it wraps, which says nothing of the wrapper.
        metadata = getattr(env, "metadata", {})
        opts_in = metadata.get("replayable") and (inner is None or metadata is not getattr(inner, "metadata", None))
        if not (opts_in or type(env).__module__.startswith(_HARMLESS_MODULES)):
            return type(env).__name__
        env = inner
    return None
