"""Which days there are, and where their series come from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs.energy import series, synthetic
from lit_rl_envs.energy.grid import HOURS
from lit_rl_envs.energy.synthetic import Dates
from lit_rl_envs.reading import Floats

LAST_TRAINING_DAY = 19


@dataclass
class Calendar:
    """Files are read on first use, so that solving other days needs none of them. What they lack is generated."""

    sources: Sequence[tuple[Path, str | None]]
    form: series.Format
    fill_in: bool

    @cached_property
    def measured(self) -> dict[str, series.Days]:
        found = series.read(self.sources, self.form)
        if any(only is None for _, only in self.sources):  # or a header that is not understood would go unnoticed
            self._lacking(found)
        return found

    @cached_property
    def _dates(self) -> Dates:
        return np.array(series.common_dates(self.measured)) if self.sources else synthetic.YEAR

    def dates(self, part: str) -> Dates:
        """Those for "training" or "evaluation", or "all"."""
        early = (self._dates - self._dates.astype("datetime64[M]")).astype(int) < LAST_TRAINING_DAY
        chosen = self._dates if part == "all" else self._dates[early == (part == "training")]
        if not len(chosen):
            raise InputError(
                f"The series have no day for {part}: days 1 to {LAST_TRAINING_DAY} of each month train, and the rest "
                "evaluate. Set `days` to 'all' to use every day for both."
            )
        return chosen

    def values(self, dates: Dates, rng: np.random.Generator) -> dict[str, Floats]:
        """[B, 24] of each series."""
        return {name: self._series(name, self.measured, dates, rng) for name in series.NAMES}

    def to_solve(self, paths: Sequence[Path]) -> dict[str, dict[str, Floats]]:
        """The series of each whole day in other files."""
        found = series.read([(path, None) for path in paths], self.form)
        found |= {name: self.measured[name] for name in self._lacking(found) if name in self.measured}
        days = {}
        for date in series.common_dates(found):
            rng = np.random.default_rng(abs(date.astype(int)))
            days[str(date)] = {name: self._series(name, found, np.array([date]), rng)[0] for name in series.NAMES}
        return days

    def _lacking(self, found: Mapping[str, series.Days]) -> list[str]:
        lacking = [name for name in series.NAMES if name not in found and self.form.scales[name] != 0]
        if lacking and not self.fill_in:
            raise InputError(
                f"The files have no column for the {' or '.join(lacking)}. Add one, name it in `columns`, set its "
                "scale to 0 if there is none, or set `fill_in` to use a generated series or the one from training."
            )
        return lacking

    def _series(self, name: str, found: Mapping[str, series.Days], dates: Dates, rng: np.random.Generator) -> Floats:
        if name in found:
            return np.array([found[name][date] for date in dates])
        scale = self.form.scales[name]
        return synthetic.SERIES[name](dates, rng).reshape(-1, HOURS) * (1.0 if scale is None else scale)
