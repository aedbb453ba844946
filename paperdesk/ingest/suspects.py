"""Classification of large moves: real ones, bad ticks, and those that only the user can explain."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from paperdesk.market.bars import PRICES, Bars, CorporateAction, Mask

CONFIRMING_BARS = 3
"""The number of consecutive bars at a new price level after which that level has persisted."""

# Stocks have lost 63% in a day, a factor of 2.7; an unreported three-for-one split is a factor of 3.
_MAX_RATIO = 2.8
# Futures have no splits, and crude oil moved from -37.63 to 10.01 in one day.
_MAX_FUTURES_RATIO = 8.0
# A two-for-one split together with a move of 10%.
_MIN_UNREPORTED_SPLIT_RATIO = 1.8
_TWO_FOR_ONE_TOLERANCE = 0.04
# Real falls of about a third are common, so only a close match counts.
_THREE_FOR_TWO_TOLERANCE = 0.02
# Two prices that differ by less than this factor are at the same level.
_NEAR_RATIO = 1.25
# No rule applies to a bar whose open and close are both within this factor of the previous close.
_MIN_JUMP_RATIO = 1.45
_RANGE_TOLERANCE = 1e-4


class SplitRisk(Enum):
    """Whether a jump in an instrument's prices can be a split that its source does not list."""

    NONE = auto()
    """The instrument cannot split, or its prices are adjusted for splits."""
    REPORTED = auto()
    """The source reports splits, possibly a day or two late."""
    UNREPORTED = auto()


class Outcome(Enum):
    """How a run of suspect bars ended."""

    REVERTED = auto()
    CONFIRMED = auto()
    """The new level persisted, or the user accepted a later bar."""
    OPEN = auto()
    """No valid bar follows."""


class Jump(NamedTuple):
    """The first bar of a run, or its first ambiguous one. Ratios are relative to the last valid close."""

    row: int
    open_ratio: float
    """NaN without an open."""
    close_ratio: float
    is_new_level: bool
    """False if only the open is implausible."""
    unit_ratio: float | None
    """The power of ten that the jump matches, if any."""
    can_be_split: bool
    listed_split: float
    """The split that the source lists on this bar, or 1."""

    @property
    def is_ambiguous(self) -> bool:
        """True if the new level would be no evidence of a real move even if it persisted."""
        return self.unit_ratio is not None or self.can_be_split

    @property
    def has_gap(self) -> bool:
        """False if the bar opened at the previous level, which excludes a split."""
        return not compute_ratio(self.open_ratio, 1) < _NEAR_RATIO

    @property
    def gap_ratio(self) -> float:
        """A split already affects the open, while the close also includes the day's move."""
        return self.close_ratio if math.isnan(self.open_ratio) else self.open_ratio

    def format_reason(self) -> str:
        name, ratio = ("close", self.close_ratio) if self.is_new_level else ("open", self.open_ratio)
        reason = f"its {name} is {np.format_float_positional(ratio, 3, fractional=False, trim='-')} times"
        reason += " the last good close"
        if self.unit_ratio:
            return f"{reason}, as if in another unit"
        if self.can_be_split and self.listed_split != 1:
            return f"{reason}, after its listed split of {self.listed_split:g}"
        return f"{reason}, as if a split were missing" if self.can_be_split and self.has_gap else reason


class SuspectRun(NamedTuple):
    """Consecutive suspect bars of one contract."""

    reasons: dict[int, str]
    """The reason for each bar, by row."""
    jump: Jump
    outcome: Outcome


def find_suspect_runs(
    bars: Bars,
    actions: Iterable[CorporateAction] = (),
    *,
    split_risk: SplitRisk,
    is_accepted: Mask | None = None,
) -> list[SuspectRun]:
    """Return the runs of `bars` that must not be traded on. Rows in `is_accepted` are always valid.

    `bars` has unadjusted prices; each contract of a chain is checked separately. A jump is an open or a close
    that differs from the last valid close by a factor above 2.8 (8 for futures, ignoring the sign), or a gap
    of the size of a split that `split_risk` allows. The first rule that matches decides:

    1. The dividends and splits in `actions` are no jump.
    2. A jump near 100, 1,000 or a higher power of ten, or its inverse, is ambiguous.
    3. A bar that opens near the last valid close, and closes within its high and low, is valid.
    4. A jump that cannot be a split is valid from its third bar (`CONFIRMING_BARS`).
    5. Any other jump is ambiguous.

    A run ends at a bar that returns to the previous level. Nothing else ends an ambiguous one.

    Whether a bar is suspect depends only on that bar, the last valid bar and the suspect bars between them,
    so later bars never change it. The first bar is checked only against its own open.
    """
    contracts = bars.columns.get("contract", np.full(len(bars), ""))
    is_future = bool(len(bars) and contracts[-1])
    order = contracts.argsort(kind="stable") if is_future else np.arange(len(bars))
    names = contracts[order]
    opens = np.abs(bars["open"][order])
    closes = np.abs(bars["close"][order])

    # Futures have no actions, so these rows are in the order of `bars`.
    splits = np.ones(len(bars))
    growth = np.ones(len(bars))
    for ex_day, kind, value in actions:
        if (row := int(bars.days.searchsorted(ex_day))) < len(bars):
            splits[row] *= value if kind == "split" else 1
            growth[row] *= value if kind == "split" else 1 + value / closes[row]

    is_contract_start = np.append(True, names[1:] != names[:-1])[: len(bars)]
    previous_closes = np.where(is_contract_start, closes, np.roll(closes, 1) / growth)
    is_candidate = (np.fmax(opens, closes) > previous_closes * _MIN_JUMP_RATIO) | (
        np.fmin(opens, closes) * _MIN_JUMP_RATIO < previous_closes
    )
    if not is_candidate.any():
        return []

    is_accepted = np.zeros(len(bars), dtype=bool) if is_accepted is None else is_accepted
    columns = {
        "row": order,
        "growth": growth,
        "split": splits,
        "is_contract_start": is_contract_start,
        "is_accepted": is_accepted[order],
    }
    scanner = _RunScanner(
        bars.select_columns(PRICES).take_rows(order).assign_columns(columns),
        _MAX_FUTURES_RATIO if is_future else _MAX_RATIO,
        split_risk,
    )
    runs = []
    next_index = 0
    for index in np.flatnonzero(is_candidate).tolist():
        if index >= next_index and (run := scanner.scan_run(index, float(previous_closes[index]))):
            runs.append(run)
            # The bar that ends a run is valid, unless it belongs to the next contract.
            next_index = index + len(run.reasons) + (run.outcome is not Outcome.OPEN)
    return sorted(runs, key=lambda run: run.jump.row)


def compute_ratio(value: float, other_value: float) -> float:
    """Return the larger of two positive values divided by the smaller, or NaN if either is NaN."""
    return max(value / other_value, other_value / value)


def match_unit_ratio(ratio: float) -> float | None:
    """Return the power of ten near the positive `ratio`, if it is at least 100 or at most 0.01."""
    if not math.isfinite(ratio):
        return None
    exponent = round(math.log10(ratio))
    power = 10.0**exponent
    return power if abs(exponent) >= 2 and compute_ratio(ratio, power) < _NEAR_RATIO else None


@dataclass(frozen=True)
class _RunScanner:
    bars: Bars
    """In order of contract and day. `growth` is the shares that one share of the previous bar has become."""
    max_ratio: float
    split_risk: SplitRisk

    def scan_run(self, start_index: int, valid_close: float) -> SuspectRun | None:
        """Return the run that starts at `start_index`, or None if that bar is valid."""
        bars = self.bars
        first_jump = self._measure_jump(start_index, valid_close)
        if bars["is_accepted"][start_index] or not self._is_suspect(start_index, first_jump):
            return None
        reasons = {first_jump.row: first_jump.format_reason()}
        previous_jump = first_jump
        bars_at_level = int(first_jump.is_new_level)
        for index in range(start_index + 1, len(bars)):
            if bars["is_contract_start"][index]:
                break
            if bars["is_accepted"][index]:
                return SuspectRun(reasons, first_jump, Outcome.CONFIRMED)
            valid_close /= bars["growth"][index]
            jump = self._measure_jump(index, valid_close)
            step_ratio = compute_ratio(jump.close_ratio, previous_jump.close_ratio * bars["growth"][index])
            # A slow drift back to the old level is no evidence that the jump was an error.
            has_returned = step_ratio > max(compute_ratio(jump.close_ratio, 1), _NEAR_RATIO)
            is_at_level = bars_at_level > 0 and not has_returned
            if not (is_at_level or self._is_suspect(index, jump)):
                return SuspectRun(reasons, first_jump, Outcome.REVERTED)

            has_new_evidence = not is_at_level or step_ratio > self.max_ratio
            if has_new_evidence and jump.is_ambiguous and not (bars_at_level and first_jump.is_ambiguous):
                first_jump = jump
            is_same_direction = (jump.close_ratio > 1) == (previous_jump.close_ratio > 1)
            bars_at_level = bars_at_level + 1 if is_at_level and is_same_direction else int(jump.is_new_level)
            if bars_at_level >= CONFIRMING_BARS and not first_jump.is_ambiguous:
                # During a collapse, the open is near the previous close instead of the bar's own close.
                open_ratios = (
                    compute_ratio(jump.open_ratio, bar.close_ratio) for bar in (jump, previous_jump)
                )
                if not all(ratio > self.max_ratio for ratio in open_ratios):
                    return SuspectRun(reasons, first_jump, Outcome.CONFIRMED)
            described_jump = first_jump._replace(close_ratio=jump.close_ratio) if is_at_level else jump
            reasons[jump.row] = described_jump.format_reason()
            previous_jump = jump
        return SuspectRun(reasons, first_jump, Outcome.OPEN)

    def _measure_jump(self, index: int, valid_close: float) -> Jump:
        open_ratio = abs(float(self.bars["open"][index] / valid_close))
        close_ratio = abs(float(self.bars["close"][index] / valid_close))
        gap_ratio = close_ratio if math.isnan(open_ratio) else open_ratio
        has_split_gap = self._is_split_sized(gap_ratio) and (
            compute_ratio(close_ratio, gap_ratio) < compute_ratio(close_ratio, 1)
        )
        is_new_level = has_split_gap or compute_ratio(close_ratio, 1) > self.max_ratio
        unit_ratio = match_unit_ratio(close_ratio) or match_unit_ratio(open_ratio)
        # A listed split that enlarges the jump may be inverted, misdated or already in the prices.
        split = float(self.bars["split"][index])
        is_split_doubtful = compute_ratio(close_ratio / split, 1) < compute_ratio(close_ratio, 1)
        can_be_split = is_new_level and (self.split_risk is SplitRisk.UNREPORTED or is_split_doubtful)
        row = int(self.bars["row"][index])
        return Jump(row, open_ratio, close_ratio, is_new_level, unit_ratio, can_be_split, split)

    def _is_split_sized(self, gap_ratio: float) -> bool:
        factor = compute_ratio(gap_ratio, 1)
        if self.split_risk is SplitRisk.UNREPORTED:
            return factor > _MIN_UNREPORTED_SPLIT_RATIO or abs(gap_ratio * 1.5 - 1) < _THREE_FOR_TWO_TOLERANCE
        return self.split_risk is SplitRisk.REPORTED and abs(factor / 2 - 1) < _TWO_FOR_ONE_TOLERANCE

    def _is_suspect(self, index: int, jump: Jump) -> bool:
        if not (jump.is_new_level or compute_ratio(jump.open_ratio, 1) > self.max_ratio):
            return False
        low, high, close = (self.bars[name][index] for name in ("low", "high", "close"))
        tolerance = abs(close) * _RANGE_TOLERANCE
        is_intraday_move = not jump.has_gap and low - tolerance <= close <= high + tolerance
        return jump.unit_ratio is not None or not is_intraday_move
