"""What a user says about the CSV files of a site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass
class Format:
    """The fields are documented as keywords of `EnergyDispatch`."""

    scales: Mapping[str, float | None]
    units: Mapping[str, str]
    price_floor: float | None
    columns: Mapping[str, str]
    ignore_columns: Sequence[str]
    readings: str | None
    stamps: str
    timezone: str | None
    day_first: bool | None
    decimal: str | None
