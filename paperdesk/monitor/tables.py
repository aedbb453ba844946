"""Tables of formatted text, shared by the terminal and the dashboard."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from paperdesk.market.currencies import COIN_DECIMALS, FIAT_DECIMALS, get_decimals
from paperdesk.market.orders import Fill

COLUMN_TYPES = frozendict(t="text", m="message", n="number", s="signed", d="date", b="book", h="health")
"""The column types by code. A page colors a signed number, and links a date to `explain`."""


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    type_codes: str
    """One key of `COLUMN_TYPES` for each column."""
    rows: list[list[str]]
    note: str = ""
    empty_text: str = "None."
    """Shown instead of the table if there are no rows."""
    total_row: list[str] = field(default_factory=list)

    @property
    def column_types(self) -> list[str]:
        return [COLUMN_TYPES[code] for code in self.type_codes]


def omit_empty_tables(*tables: Table) -> list[Table]:
    return [table for table in tables if table.rows]


def format_number(value: float | None, format_spec: str) -> str:
    """Format None and NaN as a dash. A value that rounds to zero has no minus sign."""
    if value is None or math.isnan(value):
        return "-"
    return format(value, re.sub(r"^\+?", r"\g<0>z", format_spec))


def format_money(value: float | None, currency: str, sign: str = "") -> str:
    """Format an amount with the decimals of `currency`. `sign` is "+" to mark a gain."""
    return format_number(value, f"{sign if value else ''},.{get_decimals(currency)}f")


def get_rounded_money_format(currency: str) -> str:
    """Return the format for a summary: whole units of a fiat currency, and every decimal of a coin."""
    return f",.{0 if currency in FIAT_DECIMALS else COIN_DECIMALS}f"


def format_quantity(value: float | None, significant_digits: int = 10) -> str:
    """Format a quantity or a price without trailing zeros or an exponent."""
    if value is None:
        return "-"
    magnitude = abs(float(f"{value:.{significant_digits}g}"))
    integer_part, point, fraction = np.format_float_positional(magnitude, trim="-").partition(".")
    return f"{'-' * (value < 0)}{int(integer_part):,}{point}{fraction}"


def format_price(value: float | None) -> str:
    return format_quantity(value, 7)


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, which is pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_instrument(instrument: str, contract: str) -> str:
    return f"{instrument} {contract}".strip()


def build_fills_table(
    title: str, fills: Iterable[Fill], currency: str, note: str = "", empty_text: str = "None."
) -> Table:
    rows = [
        [
            fill.date,
            format_instrument(fill.instrument, fill.contract),
            format_quantity(fill.quantity),
            format_price(fill.price),
            format_money(fill.fee, currency),
            fill.reason,
            fill.decided,
        ]
        for fill in fills
    ]
    headers = ["date", "instrument", "quantity", "price", "fee", "reason", "decided"]
    return Table(title, headers, "dtnnntd", rows, note, empty_text)
