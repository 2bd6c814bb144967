"""Whether recorded arrays fit their spaces, and which spaces they suggest if none are known."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from lightning.pytorch.utilities import rank_zero_warn
from numpy.typing import NDArray

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.offline.files import Arrays, has_next, key_of
from lit_rl_datamodules.spaces import Space, categories, is_float, leaves
from lit_rl_datamodules.spaces.masks import MaskFormat

CHUNK = 2**20
"""The numbers that are checked at once, so that a check takes little memory."""
SLACK = 1e-5
"""By how much rounding may have taken an action past its bounds."""


def guess_spaces(arrays: Arrays) -> tuple[Space, Space]:
    """Actions of an integer type are choices from 0. Others lie within 1 of 0, or as far out as the data does."""
    if not {"observations", "actions"} <= arrays.keys() or not arrays["actions"].size:
        raise InputError("it needs `observations` and `actions` as single arrays with some rows, or else an `env`.")
    seen, actions = arrays["observations"], arrays["actions"]
    if seen.dtype.kind not in "biuf" or actions.dtype.kind not in "biuf":
        raise InputError("`observations` and `actions` must hold numbers.")
    low, high, dtype = (0, 255, np.uint8) if seen.dtype == np.uint8 else (-np.inf, np.inf, np.float32)
    observed = spaces.Box(low, high, seen.shape[1:], dtype)
    if actions.dtype.kind != "f":
        counts = actions.max(0).astype(np.int64).clip(0) + 1
        return observed, spaces.MultiDiscrete(counts) if counts.ndim else spaces.Discrete(int(counts))
    reach = np.nan_to_num(np.maximum(actions.max(0), -actions.min(0)), nan=1, posinf=1).clip(1).astype(np.float32)
    rank_zero_warn("The actions' bounds are guessed from the data. Give `env` if the policy is to run in one.")
    return observed, spaces.Box(-reach, reach, actions.shape[1:])


def check(arrays: Arrays, observation_space: Space, action_space: Space) -> None:
    """Refuse the first value that does not fit, by its field and row."""
    expected = {"rewards": spaces.Box(-np.inf, np.inf, ()), "terminations": _FLAG, "truncations": _FLAG}
    expected |= {key_of("actions", leaf): leaf.space for leaf in leaves(action_space)}
    for field in ("observations", "next_observations")[: 1 + has_next(arrays)]:
        expected |= {key_of(field, leaf): leaf.space for leaf in leaves(observation_space)}
    if "action_masks" in arrays:
        expected["action_masks"] = spaces.MultiBinary(MaskFormat(action_space).width)
    if missing := expected.keys() - arrays.keys():
        raise InputError(f"`{min(missing)}` is missing.")
    if unknown := arrays.keys() - expected.keys():
        raise InputError(f"`{min(unknown)}` is no field of recorded steps, which has {', '.join(expected)}.")
    if not (rows := len(np.atleast_1d(arrays["rewards"]))):
        raise InputError("there are no steps.")
    for key, space in expected.items():
        values, shape = arrays[key], (rows, *(space.shape or ()))
        if values.shape != shape or values.dtype.kind not in "biuf":
            raise InputError(f"`{key}` must be numbers of shape {shape}, not {values.dtype} of shape {values.shape}.")
        _check_rows(key, values, _test_for(space, key.startswith("actions")), space)
    if "action_masks" in arrays and isinstance(action_space, spaces.Discrete):
        chosen = arrays["actions"].astype(np.int64) - action_space.start
        if len(illegal := np.flatnonzero(arrays["action_masks"][np.arange(rows), chosen] == 0)):
            raise InputError(f"row {illegal[0]} of `actions` is one that its `action_masks` forbid.")


_FLAG: Space = spaces.Discrete(2)


def _test_for(space: Space, is_action: bool) -> Callable[[NDArray[Any]], NDArray[np.bool_]]:
    """Observations often stray outside a Box's bounds, so for them any finite number passes."""
    if isinstance(space, spaces.Box):
        if is_action or not is_float(space):
            return lambda values: (values >= space.low - SLACK) & (values <= space.high + SLACK) & np.isfinite(values)
        return np.isfinite
    sizes, starts = (np.reshape(part, space.shape or ()) for part in categories(space))
    return lambda values: (values >= starts) & (values < starts + sizes) & (values % 1 == 0)


def _check_rows(key: str, values: NDArray[Any], fits: Callable[[Any], NDArray[np.bool_]], space: Space) -> None:
    step = max(1, CHUNK // max(1, values[0].size))
    for first in range(0, len(values), step):
        if not (good := fits(values[first : first + step])).all():
            row = first + int(good.reshape(len(good), -1).all(1).argmin())
            raise InputError(f"row {row} of `{key}` is {str(values[row])[:80]}, which is not in {space}.")
