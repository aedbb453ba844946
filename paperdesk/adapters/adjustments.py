"""Price adjustments: dividends, splits, and conversion from an adjusted price basis to raw prices."""

import math

import numpy as np

from paperdesk.adapters.base import Ambiguity
from paperdesk.config.instruments import PriceBasis
from paperdesk.errors import InputError
from paperdesk.market.bars import PRICES, Bars, CorporateAction, Floats, Mask
from paperdesk.market.calendar import Day, format_day

# The relative variation of Yahoo's adjusted closes between downloads.
_ADJUSTMENT_TOLERANCE = 2e-5
# An adjustment step larger than this fraction of the price can be a split or a special dividend.
_MAX_DIVIDEND_FRACTION = 0.15
# A dividend below this fraction of the price can be hidden by the day's move.
_MIN_VISIBLE_DIVIDEND_FRACTION = 0.045
# A move is ordinary up to this multiple of the median absolute log return of the preceding bars.
_ORDINARY_MOVE_MULTIPLE = 8
_ORDINARY_MOVE_BARS = 20
_STORED_CLOSE_TOLERANCE = 1e-3
_MAX_CLOSURE_DAYS = 15


def rescale_prices(
    bars: Bars, actions: list[CorporateAction], factor: float
) -> tuple[Bars, list[CorporateAction]]:
    """Return `bars` and `actions` with prices and dividends multiplied by `factor`."""
    return (
        bars.assign_columns({name: bars[name] * factor for name in PRICES}),
        [
            action._replace(value=action.value * factor) if action.kind == "dividend" else action
            for action in actions
        ],
    )


def extract_actions(bars: Bars) -> list[CorporateAction]:
    """Return the actions in the `dividend` and `split` columns, where NaN or zero means none."""
    days, dividends, splits = bars.days.tolist(), bars["dividend"], bars["split"]
    return sorted(
        [
            CorporateAction(days[row], "dividend", float(dividends[row]))
            for row in np.flatnonzero(dividends > 0)
        ]
        + [
            CorporateAction(days[row], "split", float(splits[row]))
            for row in np.flatnonzero((splits > 0) & (splits != 1))
        ]
    )


def add_capital_gains(dividends: Floats, gains: Floats) -> Floats:
    """Return the total distribution per bar.

    Yahoo includes a fund's capital gain in its dividend, so `gains` is added only where it exceeds the
    dividend.
    """
    amounts = np.nan_to_num(dividends)
    return np.where(amounts < gains, amounts + gains, dividends)


def convert_to_raw_prices(
    table: Bars, basis: PriceBasis | None, stored_bars: Bars, unit: float, location: str
) -> tuple[Bars, list[Ambiguity]]:
    """Return a file's unadjusted prices with explicit dividends and splits, and the ambiguous actions.

    If `basis` is None it is inferred from the columns, or `InputError` is raised. Fully adjusted prices are
    kept, and their dividends and splits are set to zero. `unit` is the value of the file's price unit in that
    of `stored_bars` and of corrections, such as 0.01 for pence.
    """
    if basis == "adjusted":
        zeros = np.zeros(len(table))
        return table.assign_columns({"dividend": zeros, "split": zeros}), []
    ambiguities: list[Ambiguity] = []
    if basis == "split-adjusted":
        table = _undo_splits(table, table["split"] > 0)
    elif basis is None and not _has_raw_closes(table, location):
        table, ambiguities = undo_restated_splits(table, stored_bars, unit)

    is_confirmed = np.zeros(len(table), dtype=bool)
    if "adj_close" in table.columns:
        is_missing = np.isnan(table["adj_close"]) & np.isfinite(table["close"])
        if is_missing.any():
            raise InputError(
                f"{location}: {format_day(table.days[is_missing][0])} has a close but no adjusted close; "
                "fill it in, or set read.columns.adj_close = 0"
            )
        table, is_confirmed, step_ambiguities = _add_implied_actions(table, unit, location)
        ambiguities += step_ambiguities
    unconfirmed = table.assign_columns({"dividend": np.where(is_confirmed, 0, table["dividend"])})
    return table, ambiguities + find_implausible_dividends(
        *rescale_prices(table, extract_actions(unconfirmed), unit)
    )


def undo_restated_splits(bars: Bars, stored_bars: Bars, unit: float) -> tuple[Bars, list[Ambiguity]]:
    """Return the unadjusted bars of a source that normally restates its history, and the ambiguous splits.

    A source can list a split before it restates the earlier prices. A stored close from before the split
    shows whether it has; otherwise the change in price does. An ambiguous split is treated as restated.
    """
    close = bars["close"]
    valid_rows = np.flatnonzero(close > 0)
    stored_closes = dict(zip(stored_bars.days.tolist(), (stored_bars["close"] / unit).tolist(), strict=True))
    is_restated = np.zeros(len(bars), dtype=bool)
    ambiguities = []
    later_factor = 1.0
    for row in np.flatnonzero((bars["split"] > 0) & (bars["split"] != 1))[::-1]:
        ratio = float(bars["split"][row])
        earlier_rows, later_rows = np.split(valid_rows, [valid_rows.searchsorted(row)])
        stored_ratios = [
            stored_closes[day] / (close[earlier_row] * later_factor)
            for earlier_row in earlier_rows[-_ORDINARY_MOVE_BARS:]
            if (day := int(bars.days[earlier_row])) in stored_closes
        ]
        matches = np.isclose(stored_ratios[-1] if stored_ratios else 0, [1, ratio], _STORED_CLOSE_TOLERANCE)
        is_restated[row] = not matches[0]
        if not matches.any() and len(earlier_rows) and len(later_rows):
            change = close[later_rows[0]] / close[earlier_rows[-1]]
            restated_move, unrestated_move = np.abs(np.log([change, change * ratio]))
            if restated_move > max(_estimate_ordinary_move(close[earlier_rows]), unrestated_move / 2):
                is_restated[row] = unrestated_move > restated_move / 2
                if is_restated[row]:
                    ambiguities.append(_describe_ambiguous_split(int(bars.days[row]), ratio, change))
        later_factor *= ratio if is_restated[row] else 1
    return _undo_splits(bars, is_restated), ambiguities[::-1]


def find_implausible_dividends(bars: Bars, actions: list[CorporateAction]) -> list[Ambiguity]:
    """Return the dividends that are far larger than the fall in the unadjusted `bars` on their ex-dates."""
    bars = bars.take_rows(bars["close"] > 0)
    ambiguities = []
    for ex_day, kind, dividend in actions:
        row = int(bars.days.searchsorted(ex_day))
        if kind != "dividend" or row == 0:
            continue
        previous_close = bars["close"][row - 1] / math.prod(
            split.value for split in actions if split.kind == "split" and split.ex_day == ex_day
        )
        fraction = dividend / previous_close
        if fraction < _MIN_VISIBLE_DIVIDEND_FRACTION:
            continue
        if row < len(bars) and bars.days[row] - ex_day <= _MAX_CLOSURE_DAYS:
            fall = previous_close - np.fmin(bars["open"][row], bars["close"][row])
            is_implausible = fall < dividend / 4 and fraction > _estimate_ordinary_move(bars["close"][:row])
        else:
            # A final payout has no price after it, and can be the whole value of the share.
            is_implausible = fraction > 2
        if is_implausible:
            reason = f"its dividend of {dividend:.7g} is far larger than the fall in price"
            answers = {
                f"dividend = {dividend / 100:.7g}": "the dividend is in another unit",
                "accept = true": "the dividend is correct",
            }
            ambiguities.append(Ambiguity(ex_day, reason, answers))
    return ambiguities


def _describe_ambiguous_split(day: Day, ratio: float, change: float) -> Ambiguity:
    reason = (
        f"its return is {change - 1:+.1%} if the source has restated earlier prices for the split of "
        f"{ratio:.7g}, and {change * ratio - 1:+.1%} if not"
    )
    return Ambiguity(
        day, reason, {"accept = true": 'they are restated; for a file that is not, set prices = "raw"'}
    )


def _estimate_ordinary_move(closes: Floats) -> float:
    """Return the largest absolute log return that is ordinary for the bar after `closes`."""
    moves = np.abs(np.diff(np.log(closes[-_ORDINARY_MOVE_BARS - 1 :])))
    return _ORDINARY_MOVE_MULTIPLE * float(np.median(moves)) if len(moves) else 0.0


def _undo_splits(bars: Bars, is_restated: Mask) -> Bars:
    """Reverse the adjustment of prices, volumes and dividends for the splits where `is_restated` is true."""
    splits = np.where(is_restated, bars["split"], 1.0)
    later_split_factor = np.cumprod(np.append(splits, 1.0)[::-1])[::-1][1:]
    unadjusted = {
        name: bars[name] * later_split_factor
        for name in (*PRICES, "dividend", "capital_gain")
        if name in bars.columns
    }
    return bars.assign_columns(unadjusted | {"volume": bars["volume"] / later_split_factor})


def _has_raw_closes(table: Bars, location: str) -> bool:
    """Return whether the columns show that no close is split-adjusted. Raise `InputError` if ambiguous."""
    if not extract_actions(table):
        return True
    if "adj_close" not in table.columns or (
        (table["dividend"] > 0).any()
        and np.allclose(
            table["close"], table["adj_close"], rtol=_ADJUSTMENT_TOLERANCE, atol=0, equal_nan=True
        )
    ):
        raise InputError(
            f"{location}: the file lists dividends or splits, and its prices may already include them; "
            'set prices = "raw", "split-adjusted" or "adjusted" for this instrument'
        )
    return bool(_find_confirmed_splits(table).any())


def _find_confirmed_splits(table: Bars) -> Mask:
    """Return a mask of the listed splits at which `close` jumps relative to the continuous `adj_close`."""
    log_ratios = np.log(np.where(table["split"] > 0, table["split"], 1.0))
    log_steps = np.log(_compute_adjustment_steps(table))
    is_confirmed: Mask = np.abs(log_steps - log_ratios) < np.abs(log_steps)
    return is_confirmed


def _compute_adjustment_steps(table: Bars) -> Floats:
    """Return the growth of `adj_close` divided by that of `close`, since the previous row that has both."""
    ratio = table["adj_close"] / table["close"]
    valid_rows = np.flatnonzero(np.isfinite(ratio))
    steps = np.ones(len(table))
    steps[valid_rows[1:]] = ratio[valid_rows[1:]] / ratio[valid_rows[:-1]]
    return steps


def _add_implied_actions(table: Bars, unit: float, location: str) -> tuple[Bars, Mask, list[Ambiguity]]:
    """Add the dividends and splits that `adj_close` implies and the file does not list.

    Also return a mask of the dividends that `adj_close` confirms, and the steps that can be either action.
    """
    close = table["close"]
    has_dividend = table["dividend"] > 0
    splits = np.where(table["split"] > 0, table["split"], 1.0)
    # In a file that is appended to daily, the adjusted close jumps at a split as the close does.
    steps = _compute_adjustment_steps(table) / np.where(_find_confirmed_splits(table), splits, 1)
    tolerance = _ADJUSTMENT_TOLERANCE + estimate_rounding_error(close, table["adj_close"])
    # The last row of a download is unadjusted, and the adjustment can restart in rows appended after it.
    is_appended = np.append(
        True, np.isclose(close, table["adj_close"], rtol=_ADJUSTMENT_TOLERANCE, atol=0)[:-1]
    )
    is_download_boundary = is_appended & (steps < 1 + tolerance) & (steps > 1 - _MAX_DIVIDEND_FRACTION)
    is_unlisted_action = (np.abs(steps - 1) > tolerance) & ~has_dividend & ~is_download_boundary
    # A file that has a column for only one kind of action omits the other kind.
    lists_dividends, lists_splits = (np.isfinite(table[name]).any() for name in ("dividend", "split"))
    is_large_step = is_unlisted_action & (steps >= 1 + _MAX_DIVIDEND_FRACTION)
    is_implied_dividend = (
        is_unlisted_action & (steps > 1) & (~is_large_step | (lists_splits and not lists_dividends))
    )
    # The vendor multiplied earlier prices by (1 - dividend / previous close).
    previous_close = np.concatenate([[np.nan], close[:-1]]) / splits
    implied_dividends = np.round(
        np.where(np.isnan(previous_close), close, previous_close) * (1 - 1 / steps), 6
    )
    dividends = table["dividend"]
    is_confirmed = np.abs(implied_dividends - dividends) <= dividends / 4 + tolerance * close
    if "capital_gain" in table.columns:
        # Either the dividend excludes the gain, or Yahoo's adjusted close counts the gain twice.
        totals = dividends + table["capital_gain"]
        has_added_gain = np.abs(implied_dividends - totals) <= totals / 50 + tolerance * close
        is_gain_excluded = has_added_gain & (previous_close - close > (dividends + totals) / 2)
        dividends = np.where(is_gain_excluded, totals, dividends)
        is_confirmed |= has_added_gain
    # Appended rows need not reflect their dividends, unless other steps suggest that the dates are wrong.
    is_checked = ~is_download_boundary | (is_implied_dividend.any() & (table.days > table.days[0]))
    # No step can confirm a final payout after the last close.
    is_checked &= table.days <= table.days[np.isfinite(close)][-1]
    if (is_conflict := has_dividend & ~is_confirmed & is_checked).any():
        gain_setting = " and read.columns.capital_gain = 0," * ("capital_gain" in table.columns)
        raise InputError(
            f"{location}: the adjusted close is inconsistent with the dividend of "
            f"{format_day(table.days[is_conflict][0])}; "
            f"ignore one of them with read.columns.dividend = 0{gain_setting} or read.columns.adj_close = 0"
        )
    ratios = np.where(np.abs(steps / np.maximum(np.rint(steps), 1) - 1) < 1e-3, np.rint(steps), steps)
    actions = {
        "dividend": np.where(is_implied_dividend, implied_dividends, dividends),
        "split": np.where(is_unlisted_action & ~is_implied_dividend, splits * ratios, splits),
    }
    ambiguities = [
        _describe_ambiguous_step(int(table.days[row]), actions["split"][row], implied_dividends[row] * unit)
        for row in np.flatnonzero(is_large_step & (lists_dividends == lists_splits))
    ]
    return table.assign_columns(actions), is_confirmed | is_implied_dividend, ambiguities


def _describe_ambiguous_step(day: Day, ratio: float, dividend: float) -> Ambiguity:
    answers = {
        f"split = {ratio:.7g}": "the shares were split",
        f"dividend = {dividend:.7g}": "the difference was paid out",
    }
    reason = "its adjusted close implies a split or a payout that the file does not list"
    return Ambiguity(day, reason, answers, is_split_assumed=True)


def estimate_rounding_error(close: Floats, adjusted_close: Floats) -> Floats:
    """Return the error bound that price rounding adds to each adjustment step, using no later row."""
    resolution = np.zeros(len(close))
    for decimals in range(7, 1, -1):
        resolution[adjusted_close == adjusted_close.round(decimals)] = 10.0**-decimals
    error = np.nan_to_num(resolution / adjusted_close + resolution / close)
    step_error: Floats = np.maximum(error, np.concatenate([error[:1], error[:-1]]))
    return step_error
