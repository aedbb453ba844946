"""Futures contracts: their names and expiry dates, and the legs that make up an instrument."""

import math
from dataclasses import dataclass
from datetime import date
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from paperdesk.market.calendar import Day, to_date, to_day

Month = int
"""A delivery month, counted from January of year 0."""

MONTH_CODES = "FGHJKMNQUVXZ"


def to_month(day: Day) -> Month:
    calendar_date = to_date(day)
    return 12 * calendar_date.year + calendar_date.month - 1


def get_month_start(month: Month) -> Day:
    return to_day(date(month // 12, month % 12 + 1, 1))


def step_month(month: Month, cycle: str, steps: int = 1) -> Month:
    """Return the month `steps` positions from `month` in `cycle`. Negative `steps` go backward."""
    for _ in range(abs(steps)):
        month += 1 if steps > 0 else -1
        while MONTH_CODES[month % 12] not in cycle:
            month += 1 if steps > 0 else -1
    return month


def parse_contract_month(contract: str, day: Day) -> Month:
    """Return the delivery month of a name such as CLK20, in the century that is nearest to `day`."""
    month_of_century = 12 * int(contract[-2:]) + MONTH_CODES.index(contract[-3])
    return month_of_century + 1200 * round((to_month(day) - month_of_century) / 1200)


@cache
def _load_business_calendar(holidays: str) -> np.busdaycalendar:
    import exchange_calendars

    calendar = exchange_calendars.get_calendar(
        {"US": "XNYS", "UK": "XLON"}[holidays], "2020-01-01", "2020-02-01"
    )
    holiday_dates = list(calendar.regular_holidays.holidays("1970-01-01", "2100-01-01"))
    # The UK's ad hoc holidays are public holidays. Those of XNYS closed only the stock exchange, not futures.
    if holidays == "UK":
        holiday_dates += calendar.adhoc_holidays
    return np.busdaycalendar(holidays=[day.date() for day in holiday_dates])


class DateRule(NamedTuple):
    """A date defined as a day of a month, moved back to a business day, plus `business_days`."""

    month: int
    """The offset from the delivery month: -1 is the previous month."""
    day: int
    """31 is the last day of any month. Values of 0 or less count back into the previous month."""
    business_days: int = 0
    day_earlier: str = ""
    """The codes of delivery months whose date comes one business day sooner."""
    until: Month | None = None
    """The last delivery month that the rule governs."""


@dataclass(frozen=True)
class ContractSpec:
    root: str
    multiplier: float
    """Money per contract for a change of 1.00 in the quote."""
    listed: str
    liquid: str
    holidays: str
    last_trade_rules: tuple[DateRule, ...]
    """Empty for a root whose file names the held contract."""
    first_notice_rules: tuple[DateRule, ...]
    margin: float
    barrels: float | None
    micro: str | None
    yahoo: str | None

    def format_contract(self, month: Month) -> str:
        return f"{self.root}{MONTH_CODES[month % 12]}{month // 12 % 100:02}"

    def shift_business_days(self, day: Day, business_days: int) -> Day:
        calendar = _load_business_calendar(self.holidays)
        shifted = np.busday_offset(np.datetime64(day, "D"), business_days, "preceding", busdaycal=calendar)
        return int(shifted.astype(np.int64))

    def get_last_trade_day(self, month: Month) -> Day:
        return self._apply_date_rules(self.last_trade_rules, month)

    def get_first_notice_day(self, month: Month) -> Day | None:
        return self._apply_date_rules(self.first_notice_rules, month) if self.first_notice_rules else None

    def get_deadline(self, month: Month) -> Day:
        """Return the first day on which the contract may not be held."""
        notice = self.get_first_notice_day(month)
        return (
            self.get_last_trade_day(month) if notice is None else min(notice, self.get_last_trade_day(month))
        )

    def _apply_date_rules(self, rules: tuple[DateRule, ...], month: Month) -> Day:
        rule = next((rule for rule in rules if rule.until is None or month <= rule.until), rules[-1])
        anchor = (
            min(get_month_start(month + rule.month) + rule.day, get_month_start(month + rule.month + 1)) - 1
        )
        return self.shift_business_days(
            anchor, rule.business_days - (MONTH_CODES[month % 12] in rule.day_earlier)
        )


class ProductLeg(NamedTuple):
    spec: ContractSpec
    ratio: int
    """Contracts in one unit of the instrument; negative for short."""
    ahead: int
    """The number of positions in the cycle after the instrument's delivery month."""


class RollWindow(NamedTuple):
    """The days that determine the roll out of one delivery month."""

    leg: int
    """The index of the leg with the earliest deadline, whose open interest or volume triggers the roll."""
    opens: Day
    """A crossover before this day is ignored, because a later month is sometimes the more liquid."""
    by_calendar: Day
    last_decision: Day
    last_exit: Day


_CROSSOVER_DAYS = 20
LAST_DECISION_DAYS = 3
"""Business days before the deadline. The roll fills a day later, leaving a day for an unscheduled holiday."""


@dataclass(frozen=True)
class Product:
    """A future, which has one leg, or a spread. Its legs roll together."""

    legs: tuple[ProductLeg, ...]
    cycle: str
    roll_days: int
    lag_open_interest: bool

    @cached_property
    def has_expiry_dates(self) -> bool:
        return all(leg.spec.last_trade_rules for leg in self.legs)

    @cached_property
    def point_values(self) -> list[float]:
        """For each leg, the profit of one unit when that leg's quote rises by 1.00."""
        return [leg.ratio * leg.spec.multiplier for leg in self.legs]

    @cached_property
    def quote_factors(self) -> list[float]:
        """Each leg's coefficient in the instrument's quote: in the legs' unit, or per barrel across roots."""
        has_single_root = len({leg.spec.root for leg in self.legs}) == 1
        if has_single_root:
            return [float(leg.ratio) for leg in self.legs]
        if all(leg.spec.barrels for leg in self.legs):
            side_sizes = [
                sum(abs(other.ratio) for other in self.legs if other.ratio * leg.ratio > 0)
                for leg in self.legs
            ]
            return [
                value / (leg.spec.barrels or 1) / side_size
                for leg, value, side_size in zip(self.legs, self.point_values, side_sizes, strict=True)
            ]
        return self.point_values

    def get_contracts(self, month: Month) -> list[str]:
        return [leg.spec.format_contract(step_month(month, self.cycle, leg.ahead)) for leg in self.legs]

    def format_label(self, month: float) -> str:
        """Return the contract names of `month`, such as RBK20/CLK20, or an empty string if it is NaN."""
        return "" if math.isnan(month) else "/".join(self.get_contracts(int(month)))

    def get_roll_window(self, month: Month) -> RollWindow:
        deadlines = [leg.spec.get_deadline(step_month(month, self.cycle, leg.ahead)) for leg in self.legs]
        leg_index = deadlines.index(min(deadlines))
        day_offsets = (_CROSSOVER_DAYS, self.roll_days, LAST_DECISION_DAYS, 1)
        return RollWindow(
            leg_index,
            *(
                self.legs[leg_index].spec.shift_business_days(deadlines[leg_index], -days)
                for days in day_offsets
            ),
        )
