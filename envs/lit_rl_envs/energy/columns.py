"""Which column holds which series. Any other column is refused, unless it is known to change nothing."""

import re

import pandas as pd

from lit_rl_datamodules import InputError
from lit_rl_envs.energy.csv_format import NAMES, Format
from lit_rl_envs.energy.units import FOREIGN, MONEY

_OTHER_MEDIUM = "(gas|water|heat|thermal|fuel|diesel|co2|carbon).?(load|demand|consum|price|tariff)"
_NO_POWER = (
    "radiation|radiance|insolation|(?<![a-z])[gd][hn]i(?![a-z])|temperature|voltage|capacity|installed|factor(?!y)"
    f"|share(?!d)|percent|angle|azimuth|zenith|elevation|reactive|apparent|cumul|curtail|cost|{MONEY}"
)
_LOOKALIKES = {
    "load": f"(?<![a-z])net.?(load|demand|consum)|residual|(down|up|over|pay)load|shedding|{_OTHER_MEDIUM}|{_NO_POWER}",
    "pv": f"thermal|{_NO_POWER}",
    "price": f"export|feed.?in|sell|{_OTHER_MEDIUM}",
}
"""Headers that contain a series' name but hold something else, such as `solar_radiation`."""
_HARMLESS = (
    r"comments?|notes?|remarks?|description|status|quality|id|index|unnamed: \d+|site|area|zone|meter|currency"
    r"|year|month|week|day|weekday|day.?of.?week|hour|minute|holiday|(\w+ )?temp(erature)?(?![a-z]).*"
)


def assign(table: pd.DataFrame, only: str | None, form: Format) -> dict[str, str]:
    """The header of each series in a table without its times. With `only`, the file was given for that one."""
    ignored = {header.lower() for header in form.ignore_columns}
    headers = [str(column) for column in table if str(column).lower() not in ignored]
    found: dict[str, str] = {}
    for name in [only] if only else NAMES:
        matches = [header for header in headers if _holds(header, name, form)]
        if only and not matches and name not in form.columns and len(headers) == 1:
            matches = [header for header in headers if _may_hold(header, name, form)]
        if len(matches) > 1 or set(matches) & set(found.values()):
            raise InputError(f"{matches} may hold the {name}, or something else. Name its column in `columns`.")
        if matches:
            found[name] = matches[0]
    # Of several candidates, the user has chosen one by its name or by its file.
    passed_over = [name for name in NAMES if only not in (None, name) or (name in found and name in form.columns)]
    passed_over += [name for name in NAMES if form.scales[name] == 0]
    for header in headers:
        if header not in found.values() and not any(_mentions(header, name, form) for name in passed_over):
            _check_harmless(header, table[header], [] if only else [name for name in NAMES if name not in found])
    if not found:
        raise InputError(f"none of {headers} is named as the {only or 'load, pv or price'}. Name it in `columns`.")
    return found


def _holds(header: str, name: str, form: Format) -> bool:
    if name in form.columns:
        return header.lower() == form.columns[name].lower()
    return _mentions(header, name, form) and not _is_lookalike(header, name)


def _may_hold(header: str, name: str, form: Format) -> bool:
    """Whether the only column of a file that was given for this series can be it. With a scale, any column can."""
    is_other = any(_mentions(header, other, form) for other in NAMES if other != name)
    return form.scales[name] is not None or not (is_other or _is_lookalike(header, name))


def _mentions(header: str, name: str, form: Format) -> bool:
    return bool(re.search(NAMES[name], header.lower())) or header.lower() == form.columns.get(name, "").lower()


def _is_lookalike(header: str, name: str) -> bool:
    return bool(re.search(f"{_LOOKALIKES[name]}|{FOREIGN}", header.lower()))


def _check_harmless(header: str, texts: pd.Series[str], lacking: list[str]) -> None:
    counts_rows = re.fullmatch(r"column \d+", header) and (pd.to_numeric(texts, errors="coerce").diff()[1:] == 1).all()
    if not (counts_rows or re.fullmatch(_HARMLESS, header.lower())):
        hint = f" The file has no column for the {' or '.join(lacking)}." if lacking else ""
        raise InputError(
            f"the column {header!r} is not known as the load, the PV's power or the price, so a schedule would leave "
            f"it out.{hint} Name it in `columns` if it is one of these, or in `ignore_columns` to go without it."
        )
