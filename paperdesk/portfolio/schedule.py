"""Selecting the days on which a book decides: every n-th trading day, or each period's last session."""

from dataclasses import dataclass

import numpy as np

from paperdesk.market.calendar import MIN_DAY, Day, Days, RebalancePeriod, get_default_next_sessions
from paperdesk.market.data import MarketData, Panel

_MONTHS_PER_PERIOD = frozendict({"month-end": 1, "quarter-end": 3, "year-end": 12})
_FIRST_SUNDAY = 3
_FIRST_MONDAY = 4


@dataclass(frozen=True)
class RebalanceSchedule:
    origin: Day
    """The schedule starts on the first trading day from `origin` on."""
    rule: int | RebalancePeriod
    """The number of trading days between decisions, or the period at whose end the book decides."""
    crypto_instruments: frozenset[str] = frozenset()
    """The book's instruments that trade on weekends."""

    def select_rows(self, panel: Panel, market: MarketData) -> Days:
        """Return the rebalance rows of `panel`. No row's result depends on a later row."""
        rows = np.arange(panel.days.searchsorted(self.origin), len(panel.days))
        if isinstance(self.rule, str):
            return self._select_period_ends(self.rule, rows, panel, market)
        if self.rule == 1:
            return rows
        # Only the days on which all markets are open count. A missing bar counts as an open market, or a halt
        # in one instrument would stop the count.
        is_missing = np.column_stack(
            [np.isin(panel.days[rows], market.missing_bars[name]) for name in panel.names]
        )
        is_unlisted = ~panel.is_listed[rows] | panel.is_delisted[rows]
        is_counted = (panel.has_bar[rows] | is_missing | is_unlisted).all(axis=1)
        counted_rows: Days = rows[is_counted]
        return counted_rows[:: self.rule]

    def _select_period_ends(
        self, period: RebalancePeriod, rows: Days, panel: Panel, market: MarketData
    ) -> Days:
        """Return the first of `rows`, and each row on which one more period is complete.

        A period is complete when the next session is in a later one. After a closure that the calendar did
        not list, that is first known on the next period's first trading day.
        """
        next_sessions = self._find_next_sessions(panel.days[rows], panel, market)
        next_periods = np.maximum.accumulate(self._to_period_indices(next_sessions, period))
        selected_rows: Days = rows[np.diff(next_periods, prepend=MIN_DAY) > 0]
        return selected_rows

    def _find_next_sessions(self, days: Days, panel: Panel, market: MarketData) -> Days:
        """Return the next session of any of the book's markets, as it was known on each of `days`."""
        no_session = np.iinfo(np.int64).max
        earliest_sessions = np.full(len(days), no_session)
        for name, bars in zip(panel.names, panel.bars, strict=True):
            sessions = get_default_next_sessions(bars.days, name in self.crypto_instruments)
            if stored := market.next_sessions.get(name):
                _, bar_rows, stored_rows = np.intersect1d(bars.days, [*stored], return_indices=True)
                sessions[bar_rows] = np.array([*stored.values()])[stored_rows]
            # Row -1, before the first bar, selects the appended value.
            sessions = np.append(sessions, MIN_DAY)[bars.find_latest_rows(days)]
            # An instrument that has missed its session may be delisted, and must not postpone a decision.
            earliest_sessions = np.minimum(earliest_sessions, np.where(sessions > days, sessions, no_session))
        return np.where(earliest_sessions == no_session, days + 1, earliest_sessions)

    def _to_period_indices(self, days: Days, period: RebalancePeriod) -> Days:
        if period == "week-end":
            # Sunday ends crypto's week, but begins the week of a market that trades from Sunday to Thursday.
            return (days - (_FIRST_MONDAY if self.crypto_instruments else _FIRST_SUNDAY)) // 7
        months = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
        return months // _MONTHS_PER_PERIOD[period]
