"""Made-up days of load, PV and prices, as [B, 24] arrays for [B] dates."""

import numpy as np
from numpy.typing import NDArray

from lit_rl_envs.energy.grid import HOURS
from lit_rl_envs.reading import Floats

type Dates = NDArray[np.datetime64]

YEAR = np.arange("2021-01-01", "2022-01-01", dtype="datetime64[D]")


def load(dates: Dates, rng: np.random.Generator) -> Floats:
    """From about 250 to 800 kW, with morning and evening peaks, quieter weekends and 5% noise."""
    peaks = 160 * _bump(13, 5) + 230 * _bump(8, 1.8) + 380 * _bump(19, 2.2)
    level = np.where(np.is_busday(dates), 1.0, 0.75)[:, None] * (1 - 0.06 * _summer(dates))
    return (270 + level * peaks) * (1 + 0.05 * rng.standard_normal((len(dates), HOURS)))


def pv(dates: Dates, rng: np.random.Generator) -> Floats:
    """Up to 280 kW, by season and cloud."""
    height = np.cos((np.arange(HOURS) - 12) * np.pi / 12) * 1.6 - 0.6
    sun = np.maximum(0.0, 0.3 + 0.25 * _summer(dates) + 0.45 * height)
    clear = np.clip(rng.uniform(0.2, 1.1, (len(dates), 1)) + rng.normal(0, 0.1, sun.shape), 0.05, 1)
    return np.asarray(280 * sun * clear)


def price(dates: Dates, rng: np.random.Generator) -> Floats:
    """About 3 a kWh, and dearer at the load's peaks."""
    level = rng.lognormal(0, 0.25, (len(dates), 1)) * np.where(np.is_busday(dates), 1.0, 0.8)[:, None]
    shape = 2.3 + 1.3 * _bump(8, 2) + 1.6 * _bump(19, 2.5)
    return np.maximum(0.5, level * shape + rng.normal(0, 0.2, (len(dates), HOURS)))


SERIES = {"load": load, "pv": pv, "price": price}


def _bump(hour: float, width: float) -> Floats:
    return np.asarray(np.exp(-0.5 * ((np.arange(HOURS) - hour) / width) ** 2))


def _summer(dates: Dates) -> Floats:
    """[B, 1] From -1 in late December to 1 in late June."""
    day: Floats = (dates - dates.astype("datetime64[Y]")).astype(np.float64)[:, None]
    return np.cos(2 * np.pi * (day - 172) / 365)
