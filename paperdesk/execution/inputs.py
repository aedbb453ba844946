"""A span's market data in the layout that the broker and the risk manager read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from paperdesk.market.bars import PRICES, Bars, Floats, Mask
from paperdesk.market.calendar import Days
from paperdesk.market.data import Panel

VolumeUnit = Literal["units", "currency", "unknown"]
"""What a source's volume counts. Vendors of coin prices give either units or their value in the currency."""

_USUAL_VOLUME_BARS = 20


@dataclass(frozen=True)
class BrokerInputs:
    """Arrays of days by instruments, without NaN.

    The price of a future is the notional of one unit. `opens` and `closes` are in the book's currency.
    """

    panel: Panel
    days: Days
    is_cash_instrument: Mask
    """By instrument: true if it is paid for in full, which excludes futures and spreads."""
    has_bar: Mask
    can_fill: Mask
    """True where there is a bar and trading is not halted."""
    capacities: Floats
    """The units that may still fill on each bar. The broker deducts each fill."""
    is_tradable: Mask
    """False before the first bar, after a delisting, and for a future that has no contract to hold."""
    opens: Floats
    closes: Floats
    traded_closes: Floats
    exchange_rates: Floats
    """The value of each instrument's currency in the book's."""
    foreign_indices: list[int]
    margin_rates: Floats
    """The required margin as a fraction of notional. Zero for cash instruments."""

    @classmethod
    def from_panel(
        cls,
        panel: Panel,
        futures_indices: list[int],
        max_volume_shares: Floats,
        volume_units: Sequence[VolumeUnit],
    ) -> Self:
        is_cash_instrument = ~np.isin(np.arange(len(panel.names)), futures_indices)
        closes = panel.align_arrays([bars.columns.get("notional", bars["close"]) for bars in panel.bars])
        # An instrument has no position or order before its first bar, so any positive price works there.
        closes = np.ascontiguousarray(np.where(panel.is_listed, closes, 1.0))
        opens = np.where(np.isnan(panel["open"]) | ~is_cash_instrument, closes, panel["open"])
        is_tradable, margin_rates = panel.is_listed & ~panel.is_delisted, np.zeros(closes.shape)
        for index in futures_indices:
            bars, is_listed = panel.bars[index], panel.is_listed[:, index]
            bar_indices = panel.bar_indices[is_listed, index]
            is_tradable[is_listed, index] &= ~np.isnan(bars["month"][bar_indices])
            margin_rates[is_listed, index] = bars["margin"][bar_indices] / bars["notional"][bar_indices]
        volumes = panel.align_arrays([*map(_get_traded_units, panel.bars, volume_units, strict=True)])
        is_halted = panel.align_arrays([*map(detect_halts, panel.bars)]) == 1
        foreign_indices = [index for index, name in enumerate(panel.names) if name in panel.conversion_rates]
        exchange_rates, traded_closes = np.ones(closes.shape), closes
        if foreign_indices:
            exchange_rates = np.ascontiguousarray(panel.align_rates("close", 1.0))
            opens, closes = opens * exchange_rates, closes * exchange_rates
            # A day whose rate is missing fills nothing, like a day whose bar is.
            is_halted |= panel.align_rates("is_missing", 0.0) == 1
        return cls(
            panel=panel,
            days=panel.days,
            is_cash_instrument=is_cash_instrument,
            has_bar=panel.has_bar.copy(),
            can_fill=np.ascontiguousarray(panel.has_bar & ~is_halted),
            capacities=np.ascontiguousarray(np.where(volumes > 0, volumes, np.inf) * max_volume_shares),
            is_tradable=np.ascontiguousarray(is_tradable),
            opens=np.ascontiguousarray(opens),
            closes=closes,
            traded_closes=traded_closes,
            exchange_rates=exchange_rates,
            foreign_indices=foreign_indices,
            margin_rates=margin_rates,
        )


def detect_halts(bars: Bars) -> Mask:
    """Return which bars are flat with zero volume, in an instrument that normally has volume.

    Normally means on most of the 20 bars before a run of such bars, so a halt of any length stays one.
    """
    is_idle: Mask = bars["volume"] == 0
    if not is_idle.any():
        return is_idle
    prices = np.array([bars[column] for column in PRICES])
    is_idle &= np.fmax.reduce(prices) == np.fmin.reduce(prices)
    row_counts = np.arange(len(bars) + 1)
    run_starts = np.maximum.accumulate(np.where(is_idle, 0, row_counts[1:]))
    window_starts = np.maximum(run_starts - _USUAL_VOLUME_BARS, 0)
    volume_counts = np.concatenate([[0], np.cumsum(bars["volume"] > 0)])
    has_usual_volume = (
        2 * (volume_counts[run_starts] - volume_counts[window_starts]) > run_starts - window_starts
    )
    is_halted: Mask = is_idle & has_usual_volume
    return is_halted


def _get_traded_units(bars: Bars, unit: VolumeUnit) -> Floats:
    """Return each bar's volume in units. It is 0 or NaN where unknown, as for an estimated contract."""
    volumes = bars["volume"]
    if "estimated" in bars.columns:
        return np.where(bars["estimated"] > 0, 0, volumes)
    if unit == "units":
        return volumes
    converted: Floats = volumes / bars["close"]
    # The larger reading limits a fill only if both readings would.
    return converted if unit == "currency" else np.maximum(converted, volumes)
