"""Estimating futures contracts from a front-month series, and the limits of those estimates."""

import numpy as np

from paperdesk.adapters.base import ContractStrip, Feed
from paperdesk.adapters.futures import get_root_aliases
from paperdesk.config.roots import get_built_in_spec
from paperdesk.market.bars import PRICES, Bars, Floats, merge_by_day
from paperdesk.market.calendar import MIN_DAY, Span
from paperdesk.market.contracts import ContractSpec, Month, Product, step_month, to_month
from paperdesk.market.rolls import create_empty_chain, to_contract_chain

FINANCED_ROOTS = frozenset({"GC", "MGC", "SI"})
"""The roots whose front month is deliverable at once, so that its price is the spot price.

A later contract converges to spot at the cost of financing the metal, which its estimate must deduct.
"""

# Measured by benchmarks/estimated_futures.py: within 1.5% a year of the real chain in both periods.
_ACCURATE_ROOTS = frozenset({"CL", "GC"})
_MEASURED_ROLL_DAYS = 5
# A close within this fraction of the previous close can be a repeat of the expired contract's.
_REPEAT_TOLERANCE = 0.005
# Treasury bill rates are quoted for a year of this many days.
_RATE_BASIS_DAYS = 360


def find_estimate_defect(product: Product, feed: Feed) -> str | None:
    """Return why the estimated contracts in `feed` cannot be relied on, or None if they can."""
    spec = product.legs[0].spec
    if len(product.legs) > 1:
        return "estimates do not reproduce the returns of a spread"
    if spec.root not in _ACCURATE_ROOTS:
        return f"estimates of {spec.root} are not known to be within 1.5% a year of the real contracts"
    measured_spec = get_built_in_spec(spec.root)
    if (product.cycle, product.roll_days, spec.listed, spec.last_trade_rules) != (
        measured_spec.liquid,
        _MEASURED_ROLL_DAYS,
        measured_spec.listed,
        measured_spec.last_trade_rules,
    ):
        return f"estimates of {spec.root} hold only for its default `months`, `roll_days` and expiry dates"
    if spec.root in FINANCED_ROOTS and not feed.is_financed:
        return f"estimates of {spec.root} need Yahoo's Treasury bill rate to deduct the cost of financing"
    opens = feed.bars["open"][feed.bars["estimated"] == 1]
    if np.isnan(opens).mean() > 0.5:
        return "without opening prices, estimates omit the return of each day after an expiry"
    return None


def _compute_financing_factors(front: Bars, rates: Bars) -> Floats:
    """Return each bar's discount factor since the previous bar, at the last of `rates` before its day."""
    rate_rows = rates.find_latest_rows(front.days - 1)
    percentages = np.where(rate_rows >= 0, rates["close"][rate_rows], 0)
    day_counts = np.diff(front.days, prepend=front.days[0])
    factors: Floats = 1 / (1 + percentages / 100 * day_counts / _RATE_BASIS_DAYS)
    return factors


def _compute_daily_growth(front: Bars, spec: ContractSpec) -> Floats:
    """Return each close divided by the previous close, excluding roll gaps.

    The first bar after an expiry belongs to a new contract, so its growth is close / open, or 1 if it has no
    open.
    """
    close: Floats = front["close"]
    base_price = np.concatenate([close[:1], close[:-1]])
    open_price = np.where(front["open"] > 0, front["open"], close)
    # A micro root's series can be its parent's, which has different expiry dates.
    parents = [get_built_in_spec(root) for root in get_root_aliases(spec)[1:]]
    for series_spec in (spec, *parents):
        month = step_month(to_month(int(front.days[0])) - 2, series_spec.listed)
        while (
            row := int(front.days.searchsorted(series_spec.get_last_trade_day(month), side="right"))
        ) < len(front):
            base_price[row] = open_price[row]
            # Yahoo sometimes repeats the expired contract for a day, and switches only on the next.
            if (
                row + 1 < len(front)
                and front["open"][row] == close[row]
                and abs(close[row] / close[max(row - 1, 0)] - 1) < _REPEAT_TOLERANCE
            ):
                base_price[row + 1] = open_price[row + 1]
            month = step_month(month, series_spec.listed)
    return close / base_price


def estimate_contracts(
    front: Bars, months: list[Month], strip: ContractStrip, stored_bars: Bars, rates: Bars | None = None
) -> Bars:
    """Estimate the bars of each of `months` after `stored_bars`, from the front month's returns.

    A contract continues from its last stored close, or otherwise starts at the front month's price. If
    `rates` is given, in percent a year, financing at those rates is deducted from each return.
    """
    parts = [create_empty_chain()]
    first_day = int(stored_bars.days.max(initial=MIN_DAY)) + 1
    financing_factors = _compute_financing_factors(front, rates) if rates else 1.0
    growth = (_compute_daily_growth(front, strip.spec) * financing_factors).tolist()
    for month in months:
        contract = strip.spec.format_contract(month)
        active_span = strip.get_active_span(month)
        rows = front.get_row_slice(Span(max(active_span.first, first_day), active_span.last))
        if rows.start >= rows.stop:
            continue
        start_row = rows.start + 1
        closes = [float(front["close"][rows.start])]
        if contract_bars := stored_bars.take_rows(stored_bars["contract"] == contract):
            # Starting from a day that the front month lacks would count one price move twice.
            contract_bars = contract_bars.take_rows(np.isin(contract_bars.days, front.days)) or contract_bars
            start_row = int(front.find_latest_rows(contract_bars.days[-1:])[0]) + 1
            closes = [float(contract_bars["close"][-1])]
        # Rounding daily makes the closes independent of where the estimate is resumed.
        for row in range(start_row, rows.stop):
            closes.append(round(closes[-1] * growth[row], 6))
        close = np.array(closes[rows.start - rows.stop :])
        prices = {column: (front[column][rows] / front["close"][rows] * close).round(6) for column in PRICES}
        parts.append(
            to_contract_chain(Bars(front.days[rows], prices | {"close": close}), contract, estimated=True)
        )
    return merge_by_day(parts)
