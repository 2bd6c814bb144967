"""Which days there are, and where their series come from."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs.energy import series, synthetic
from lit_rl_envs.energy.csv_format import NAMES, Format
from lit_rl_envs.energy.grid import HOURS
from lit_rl_envs.reading import Floats

LAST_TRAINING_DAY = 19


@dataclass
class Calendar:
    """Files are read on first use, so that solving other days needs none of them. What they lack is generated."""

    sources: series.Sources
    form: Format
    fill_in: bool
    recalled: Mapping[str, str] | None = None
    """The `references` with which a loaded policy was trained, perhaps on other files."""

    @cached_property
    def measured(self) -> dict[str, series.Days]:
        found = series.read(series.columns_in(self.sources, self.form), self.form, self.recalled)
        # A series may be lacking only because its header was not understood, so that is refused without `fill_in`.
        if any(only is None for _, only in self.sources):
            self._lacking(found)
        return found

    def references(self) -> dict[str, str]:
        """For each series, the header whose unit its scale belongs to, as far as that can still be found out."""
        try:
            return series.references(series.columns_in(self.sources, self.form), self.form, self.recalled or {})
        except InputError, OSError:  # training reports these, and solving needs no training files
            return dict(self.recalled or {})

    @cached_property
    def _readings_a_day(self) -> int:
        return _finest(day for days in self.measured.values() for day in days.values())

    @cached_property
    def _dates(self) -> synthetic.Dates:
        return np.array(series.common_dates(self.measured)) if self.sources else synthetic.YEAR

    def dates(self, part: str) -> synthetic.Dates:
        """The dates for "training", those for "evaluation", or "all"."""
        early = (self._dates - self._dates.astype("datetime64[M]")).astype(int) < LAST_TRAINING_DAY
        chosen = self._dates if part == "all" else self._dates[early == (part == "training")]
        if not len(chosen):
            raise InputError(
                f"The series have no day for {part}: days 1 to {LAST_TRAINING_DAY} of each month train, and the rest "
                "evaluate. Set `days` to 'all' to use every day for both."
            )
        return chosen

    def values(self, dates: synthetic.Dates, rng: np.random.Generator) -> dict[str, Floats]:
        """[B, 24 K] of each series, with as many readings an hour as the finest file needs."""
        return {name: self._series(name, self.measured, dates, rng, self._readings_a_day) for name in NAMES}

    def to_solve(self, paths: Sequence[Path]) -> dict[str, dict[str, Floats]]:
        """The [24 K] readings of each series on each whole day in other files."""
        trained = self.references() if self.recalled is None else self.recalled
        found = series.read(series.columns_in([(path, None) for path in paths], self.form), self.form, trained)
        found |= {name: self.measured[name] for name in self._lacking(found) if name in self.measured}
        days = {}
        for date in series.common_dates(found):
            rng, count = np.random.default_rng(abs(date.astype(int))), _finest(each[date] for each in found.values())
            days[str(date)] = {name: self._series(name, found, np.array([date]), rng, count)[0] for name in NAMES}
        return days

    def _lacking(self, found: Mapping[str, series.Days]) -> list[str]:
        lacking = [name for name in NAMES if name not in found and self.form.scales[name] != 0]
        if lacking and not self.fill_in:
            raise InputError(
                f"The files have no column for the {' or '.join(lacking)}. Add one, name it in `columns`, set its "
                "scale to 0 if there is none, or set `fill_in` to use a generated series or the one from training."
            )
        return lacking

    def _series(
        self, name: str, found: Mapping[str, series.Days], dates: synthetic.Dates, rng: np.random.Generator, count: int
    ) -> Floats:
        """[B, count] readings of one series, from the files or else generated. A coarser reading is repeated."""
        if name in found:
            return np.array([(day := found[name][date]).repeat(count // len(day)) for date in dates])
        scale = self.form.scales[name]
        hourly = synthetic.SERIES[name](dates, rng).reshape(-1, HOURS) * (1.0 if scale is None else scale)
        return hourly.repeat(count // HOURS, 1)


def _finest(days: Iterable[Floats]) -> int:
    """The fewest readings a day in which each of these days can be given."""
    return math.lcm(HOURS, *set(map(len, days)))
