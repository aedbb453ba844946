"""Gap detection."""

import numpy as np
import pytest

from paperdesk.ingest.validation import find_gaps
from paperdesk.market.calendar import Span, TradingHours


@pytest.mark.parametrize(
    ("max_holiday_days", "expected"),
    [(0, [[2], [4, 5, 6], [8, 9]]), (2, [[4, 5, 6], [8, 9]]), (3, [[8, 9]])],
)
def test_short_gap_is_holiday_only_if_followed_by_bar(max_holiday_days, expected):
    bar_days = np.array([1, 3, 7])
    assert find_gaps(bar_days, TradingHours(weekends=True), Span(1, 9), max_holiday_days) == expected
