"""The units in headers, and the factor that turns a column into kW, or into a price for a kWh.

A scale belongs to one unit, its reference. A column in another unit is converted to that before it is scaled.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from lit_rl_datamodules import InputError
from lit_rl_envs.energy.csv_format import Format

_CODES = "eur|usd|gbp|chf|dkk|sek|nok|pln|czk|huf|jpy|cny|inr|krw|aud|cad|nzd|brl|zar"
MONEY = rf"[€$£¥]|(?:(?<![a-z])|(?<=price))(?:{_CODES})(?=(?:os?|o?cents?)?(?:per|[^a-z]|$))"
FOREIGN = (
    r"(?<!\d)(?<!\d )%|/ ?(?:m[2²³3]|m\^|k?wp)|wm.?2|[kmg]var?h?(?![a-z])|(?<![a-z])twh?(?![a-z])"
    r"|btu|therms?\b|(?<![a-z])[kmg]j(?![a-z])"
    r"|[(\[](?:k?[avj]|var?|hp|p\.?u\.?|m[3³]|[kmg]?wp)[)\]]"
)
"""Units that no fixed factor turns into kW, or that are too rare to convert."""

_SYMBOLS = {"€": "eur", "£": "gbp", "$": "usd", "¥": "jpy"}
_DOLLARS = {"usd", "aud", "cad", "nzd"}
_CENTS = r"¢|pence|(?<!per)(?<!re)cents?(?:per|[^a-z])|(?<![a-z])(?:cts?|c|p|rp|[oøö]re)(?=[ _]?(?:/|per|kwh))"
_BARE_CENTS = r"¢|(?<![a-z])(?:cents?|cts?|pence)(?![a-z])"
_PREFIXES = {"": 1e-3, "k": 1.0, "m": 1e3, "g": 1e6}
_WATTS = re.compile(
    r"(?P<amount>[\d.]+ ?)?(?:(?P<long>kilo|mega|giga|)[ -]?watts?|(?P<short>[kmg]|(?<![a-z])[kmg][ _])w"
    r"|(?<![a-z])w(?=h| ?[)\]]|$))"
    r"(?P<hours>[ ·*-]?h(?:ours?)?)?(?![a-z])(?P<hourly> ?/ ?h(?![a-z]))?"
)
_BEFORE_A_UNIT = r"(?:^|[^a-z]|per|in|load|demand|consumption|pv|solar|power|energy)$"
"""A unit may be joined to these words, as in LoadMW. The end of any other, such as BMW, is none."""
_PER_MWH = 1e-3


class Unit(NamedTuple):
    size: float
    """In kW or kWh, or for a price in its currency for a kWh."""
    is_energy: bool
    currency: str | None
    share: float
    """The share of the currency in which a price is given: 0.01 for cents."""


def unit_of(name: str, header: str) -> Unit | None:
    """The last unit in the header of a series. A size such as "2 MW plant" or "per 100 kWh" is none."""
    text = header.lower()
    *_, found = None, *_WATTS.finditer(text)
    if found is None or (found["amount"] and name == "price"):
        return None
    size = _PREFIXES[(found["long"] or found["short"] or "")[:1]]
    if size != 1 and not re.search(_BEFORE_A_UNIT, text[: found.start()]):
        return None
    if name != "price":
        is_size = found["amount"] and (size != 1 or re.fullmatch("10+ ?", found["amount"]))
        return None if is_size else Unit(size, bool(found["hours"] and not found["hourly"]), None, 1.0)
    money = re.search(MONEY, text)
    currency = money and _SYMBOLS.get(money[0], money[0])
    return Unit(1 / size, False, currency, 0.01 if re.search(_CENTS, text) else 1.0)


def reference_among(name: str, headers: Sequence[str], scale: float | None) -> str:
    """The header whose unit the scale was chosen for, of those that a series has in some files."""
    sizes = {header: unit.size * unit.share for header in headers if (unit := unit_of(name, header))}
    fitting = [header for header, size in sizes.items() if scale is None or math.isclose(size, scale)]
    if scale and not fitting and len(set(sizes.values())) > 1:
        raise InputError(f"{[*sizes]} have different units. Say in `units` which one `{name}_scale` is for.")
    return [*fitting, *sizes, *headers][0]


def factor(name: str, header: str, reference: str, form: Format) -> float:
    """What a column is multiplied by."""
    scale, unit, wanted = form.scales[name], unit_of(name, header), unit_of(name, reference)
    is_stated = name in form.units
    if unit is None:
        if scale is None and not is_stated and (_has_odd_unit(header) or (wanted and wanted.size != 1)):
            other = "" if header == reference else f", and elsewhere the {name} is {reference!r}"
            raise InputError(f"{header!r} has no unit that is known{other}. Set `units` or `{name}_scale`.")
        return scale if scale is not None else wanted.size if wanted else 1.0
    size = unit.size * unit.share
    # This price scale only ever stands for a price for a MWh, so another unit in a header takes its place.
    if name == "price" and scale == _PER_MWH and not is_stated and not (wanted and wanted.size == _PER_MWH):
        return size
    if wanted is None:
        if scale is not None and not math.isclose(scale, size):
            raise _unknown_reference(name, header, scale)
        return size
    if unit.currency and wanted.currency and unit.currency != wanted.currency:
        raise InputError(
            f"{header!r} is in another currency than {reference!r}. Give its unit in `units`, and put the exchange "
            "rate into `price_scale`."
        )
    return (wanted.size if scale is None else scale) * (size / (wanted.size * wanted.share))


def is_energy(name: str, header: str, references: Mapping[str, str], form: Format) -> bool:
    """Whether a column's readings add up to an hour's value."""
    if name == "price":
        return False
    unit = unit_of(name, header) or unit_of(name, form.units.get(name, ""))
    wanted = {each: unit_of(each, text) for each, text in references.items() if each != "price"}
    # Where no header lacks a unit, `readings` can only be meant to correct the one that it was chosen for.
    corrected = wanted[name] if form.readings and all(wanted.values()) else None
    if unit is None or (corrected and corrected.is_energy == unit.is_energy):
        return form.readings == "energy"
    return unit.is_energy


def check_solvable(name: str, header: str, trained: Mapping[str, str], form: Format) -> None:
    """Refuse a column to solve that can be read in two ways, because the training files show no unit to go by."""
    scale, unit = form.scales[name], unit_of(name, header)
    if name == "price" and unit is None and name not in form.units and (scale is None or name in trained):
        is_cents, was_cents = (re.search(_BARE_CENTS, text.lower()) for text in (header, trained.get(name, "")))
        if is_cents and not was_cents:
            raise InputError(f"{header!r} is in cents, unlike in training. Give it its whole unit, such as ct/kWh.")
    if unit is None or name in form.units or unit_of(name, trained.get(name, "")):
        return
    if scale is None and unit.share != 1:
        raise InputError(
            f"{header!r} is in cents. Set `price_scale` to 0.01, or to 1 if the generators' costs are too."
        )
    if name != "price" and scale is not None and scale in _PREFIXES.values() and scale not in (1, unit.size):
        raise _unknown_reference(name, header, scale)


def without_currency(texts: pd.Series[str], header: str) -> pd.Series[str]:
    """Prices without the sign or code of their currency, which must be the same throughout."""
    money = re.compile(rf"[€$£¥]|(?<![a-z])(?:{_CODES})(?![a-z])", re.IGNORECASE)
    found = {_SYMBOLS.get(each, each.lower()) for each in money.findall(" ".join(texts))}
    named = {_SYMBOLS.get(each, each) for each in re.findall(MONEY, header.lower())}
    # Several countries write their own dollars as $.
    if len(found) > 1 or (found and named and found != named and not (found == {"usd"} and named <= _DOLLARS)):
        raise InputError(f"{header!r} has prices in several currencies: {', '.join(sorted(found | named)).upper()}.")
    return texts.str.replace(money, "", regex=True).str.strip()


def check_title(title: str, name: str, header: str, form: Format) -> None:
    """Refuse a column without a unit under a title such as "Values in MW", which may or may not mean it."""
    is_unknown = form.scales[name] is None and name not in form.units and not unit_of(name, header)
    if is_unknown and (unit := unit_of(name, title)) and unit.size * unit.share != 1:
        raise InputError(f"{header!r} has no unit, but the title {title[:60]!r} has. Set `units` or `{name}_scale`.")


def _has_odd_unit(header: str) -> bool:
    return bool(re.search(FOREIGN, header.lower()) or _WATTS.search(header.lower()))


def _unknown_reference(name: str, header: str, scale: float) -> InputError:
    return InputError(
        f"{header!r} has a unit, but it is not known which unit the `{name}_scale` of {scale:g} was chosen for. "
        f"Say so in `units`, as in {{{name}: {'EUR/MWh' if name == 'price' else 'MW'}}}."
    )
