"""Which days there are, and where their series come from."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs.energy import clocks, series, synthetic
from lit_rl_envs.energy.csv_format import NAMES, Format
from lit_rl_envs.energy.grid import HOURS
from lit_rl_envs.reading import Floats

LAST_TRAINING_DAY = 19
STEPS_AN_HOUR = (1, 2, 3, 4)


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
    def _dates(self) -> synthetic.Dates:
        """Those of 24 hours, since a batch's episodes have one length."""
        if not self.sources:
            return synthetic.YEAR
        days = next(iter(self.measured.values()))
        return np.array(
            [date for date in series.common_dates(self.measured) if days[date].hours == HOURS], "datetime64[m]"
        )

    @cached_property
    def _per_hour(self) -> int:
        return math.lcm(*{day.per_hour for days in self.measured.values() for day in days.values()})

    def dates(self, part: str) -> synthetic.Dates:
        """The dates for "training", those for "evaluation", or "all"."""
        days = self._dates.astype("datetime64[D]")
        early = (days - days.astype("datetime64[M]")).astype(int) < LAST_TRAINING_DAY
        chosen = self._dates if part == "all" else self._dates[early == (part == "training")]
        if not len(chosen):
            raise InputError(
                f"The series have no day for {part}: days 1 to {LAST_TRAINING_DAY} of each month train, and the rest "
                "evaluate. Set `days` to 'all' to use every day of 24 hours for both."
            )
        return chosen

    def values(self, dates: synthetic.Dates, rng: np.random.Generator) -> tuple[dict[str, Floats], float]:
        """[B, T, K] readings of each series in `T` steps, and a step's hours. The finest file decides both."""
        return self._readings(self.measured, dates, np.arange(HOURS) * 60, self._per_hour, rng)

    def to_solve(self, paths: Sequence[Path]) -> Iterator[tuple[str, list[str], dict[str, Floats], float]]:
        """For each whole day in other files: its date, the T + 1 times that bound its steps, and its `values`."""
        trained = self.references() if self.recalled is None else self.recalled
        found = series.read(series.columns_in([(path, None) for path in paths], self.form), self.form, trained)
        found |= {name: self.measured[name] for name in self._lacking(found) if name in self.measured}
        for start in series.common_dates(found):
            days = [each[start] for each in found.values()]
            face, per_hour = days[0].face[:: days[0].per_hour], math.lcm(*(day.per_hour for day in days))
            rng = np.random.default_rng(abs(start.astype("datetime64[D]").astype(int)))
            readings, hours = self._readings(found, np.array([start]), face, per_hour, rng)
            minutes = np.append(face[:, None] + np.arange(0, 60, round(60 * hours)), clocks.MINUTES)
            times = [str(time).replace("T", " ") for time in start + minutes.astype("timedelta64[m]")]
            yield series.date_of(start), times, {name: part[0] for name, part in readings.items()}, hours

    def _lacking(self, found: Mapping[str, series.Days]) -> list[str]:
        lacking = [name for name in NAMES if name not in found and self.form.scales[name] != 0]
        if lacking and not self.fill_in:
            raise InputError(
                f"The files have no column for the {' or '.join(lacking)}. Add one, name it in `columns`, set its "
                "scale to 0 if there is none, or set `fill_in` to use a generated series or the one from training."
            )
        return lacking

    def _readings(
        self,
        found: Mapping[str, series.Days],
        dates: synthetic.Dates,
        face: clocks.Minutes,
        per_hour: int,
        rng: np.random.Generator,
    ) -> tuple[dict[str, Floats], float]:
        """`values` from the files, or else generated, for the hours of a `face`. A coarser reading is repeated."""
        steps, readings = max(each for each in STEPS_AN_HOUR if per_hour % each == 0), {}
        for name in NAMES:
            if name in found:
                days = (found[name][date].values for date in dates)
                values = np.array([day.repeat(len(face) * per_hour // len(day)) for day in days])
            else:
                scale, midnights = self.form.scales[name], dates.astype("datetime64[D]")
                hours = ((dates - midnights).astype("timedelta64[m]").astype(int)[:, None] + face) // 60 % HOURS
                hourly = np.take_along_axis(synthetic.SERIES[name](midnights, rng), hours, 1)
                values = hourly.repeat(per_hour, 1) * (1.0 if scale is None else scale)
            readings[name] = values.reshape(len(dates), len(face) * steps, -1)
        return readings, 1 / steps
