"""Which readings fill a day. On a day on which the clocks change, they repeat or skip an hour."""

import datetime as dt
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lit_rl_envs.energy.grid import HOURS

MINUTES = 60 * HOURS
USUAL_ZONES = (
    *("Europe/Berlin", "Europe/London", "Europe/Helsinki"),
    *("America/New_York", "Australia/Sydney", "Pacific/Auckland"),
)
"""Without `timezone`, a missing or repeated hour is a clock change only where one of these has it."""

type Minutes = NDArray[np.int64]
"""Times on the clock, in minutes since a day began."""


def faces(start: np.datetime64, step: int, timezone: str | None) -> list[Minutes]:
    """The ways in which readings of `step` minutes can fill the day from `start`: without a change, and with any."""
    return [np.arange(0, MINUTES, step), *_changes(start.astype(dt.datetime), step, timezone)]


@cache
def _changes(start: dt.datetime, step: int, timezone: str | None) -> list[Minutes]:
    found = []
    for zone in map(ZoneInfo, [timezone] if timezone else USUAL_ZONES):
        first, last = (each.replace(tzinfo=zone) for each in (start, start + dt.timedelta(days=1)))
        if first.utcoffset() != last.utcoffset():
            times = pd.date_range(
                first.astimezone(dt.UTC), last.astimezone(dt.UTC), freq=f"{step}min", inclusive="left"
            )
            clock = times.tz_convert(zone).tz_localize(None).to_numpy("datetime64[m]")
            found.append((clock - np.datetime64(start, "m")).astype(np.int64))
    return found


def arrange(start: np.datetime64, minutes: Minutes, timezone: str | None) -> tuple[Any, Minutes] | None:
    """If these readings fill a day: their order, and the day's face. Of two equal times, the first stays first."""
    distinct = np.unique(minutes)
    step = int(np.diff(distinct).min()) if len(distinct) > 1 else MINUTES
    order = np.argsort(minutes, kind="stable")
    for face in faces(start, step, timezone) if 60 % step == 0 and distinct[0] < step else ():
        if np.array_equal(np.sort(face), minutes[order] - distinct[0]):
            return order[np.argsort(np.argsort(face, kind="stable"))], face
    return None


def fault(minutes: Minutes, first_minute: int) -> str:
    """Why a day's readings do not fill it."""
    if len(twice := (ordered := np.sort(minutes))[1:][np.diff(ordered) == 0]):
        return "{:02}:{:02} comes twice".format(*divmod((int(twice[0]) + first_minute) % MINUTES, 60))
    counts = np.bincount(minutes // 60, minlength=HOURS)
    if counts.min() < counts.max():
        return f"readings are missing in hour {(counts.argmin() + first_minute // 60) % HOURS}"
    return "readings are unevenly spaced"
