"""Comparing a feed with the stored bars: a rescaled history, or the prices of another instrument."""

from typing import NamedTuple

import numpy as np

from paperdesk.adapters.adjustments import estimate_rounding_error
from paperdesk.adapters.base import Ambiguity
from paperdesk.market.bars import Bars

PRICE_TOLERANCE = 1e-4
"""The relative difference below which two closes are equal."""

_MIN_OVERLAP_BARS = 3
# One revised close changes the ratio twice, and a dividend that the source adjusted for late changes it once.
_BARS_PER_RATIO_CHANGE = 8
# The closes of one instrument at two vendors differ by less than this fraction on most days.
_MAX_VENDOR_DIFFERENCE = 0.02


class OverlapComparison(NamedTuple):
    factor: float = 1.0
    """The factor that reverses a rescaling of all history, as in a new download of adjusted prices."""
    mismatch: Ambiguity | None = None
    """Set for the first new bar if the source's closes do not belong to the stored series."""


def compare_overlap(source_bars: Bars, stored_bars: Bars) -> OverlapComparison:
    """Compare the closes of the days that both have. A rescaling needs one ratio across those days."""
    _, stored_rows, source_rows = np.intersect1d(stored_bars.days, source_bars.days, return_indices=True)
    if len(stored_rows) < _MIN_OVERLAP_BARS:
        return OverlapComparison()
    stored_closes, source_closes = stored_bars["close"][stored_rows], source_bars["close"][source_rows]
    ratios = stored_closes / source_closes
    median_ratio = float(np.median(ratios))
    if abs(ratios[-1] - 1) <= PRICE_TOLERANCE:
        return OverlapComparison()

    # Both series were rounded, at two days each.
    tolerances = 2 * (PRICE_TOLERANCE + estimate_rounding_error(stored_closes, source_closes))
    ratio_change_count = np.count_nonzero(np.abs(np.diff(np.log(ratios))) > tolerances[1:])
    if ratio_change_count <= len(ratios) // _BARS_PER_RATIO_CHANGE:
        is_rescaled = abs(median_ratio - 1) > PRICE_TOLERANCE and abs(ratios[-1] / median_ratio - 1) < abs(
            ratios[-1] - 1
        )
        latest_ratio = np.sort(ratios[-_MIN_OVERLAP_BARS:])[1]
        is_latest = np.abs(ratios / latest_ratio - 1) <= tolerances
        return OverlapComparison(float(np.median(ratios[is_latest])) if is_rescaled else 1.0)

    new_days = source_bars.days[source_bars.days > stored_bars.days[-1]]
    if not len(new_days) or np.median(np.abs(np.log(ratios))) <= _MAX_VENDOR_DIFFERENCE:
        return OverlapComparison()
    reason = (
        f"the stored closes are {ratios.min():.3g} to {ratios.max():.3g} times the source's for the same "
        "days, as if it had another instrument's prices"
    )
    answers = {"accept = true": "the source is correct, and the stored closes are not"}
    return OverlapComparison(mismatch=Ambiguity(int(new_days[0]), reason, answers))
