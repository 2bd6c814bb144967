"""The series in a site's CSV files, and what a user says about their format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

NAMES = {"load": "load|demand|consumption", "pv": "pv|solar|photovolt", "price": "price|tariff"}
"""The three series, each with a pattern of the words by which a header names it."""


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
