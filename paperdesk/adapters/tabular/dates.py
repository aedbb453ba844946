"""Date parsing. The order of day, month and year is inferred from the whole column."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from paperdesk.adapters.tabular.cells import CellError
from paperdesk.config.instruments import ReadOptions
from paperdesk.market.calendar import MIN_DAY, Day, Days, to_day, to_days

_ISO_COLUMN = re.compile(r"(?:\d{4}-\d\d-\d\d\n)*", re.ASCII)
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:letters]: number for number, name in enumerate(_MONTHS.split(), 1) for letters in (3, 4, None)
}
_PART = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_DATE_PATTERN = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]*\s+)?"
    rf"(?:{_PART}[-/.,\s]+{_PART}[-/.,\s]+{_PART}\.?|(\d{{4}})(\d\d)(\d\d)|(\d\d)([a-z]{{3}})(\d{{4}}))"
    r"(?:[t,\s]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?\s*+(?P<half>[ap]m)?"
    r"\s*(?:(?:utc|gmt)(?=[+-]))?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?(?:[a-z]{1,3}t)?)?",
    re.ASCII,
)
_EPOCH = re.compile(r"(\d{9,10})(?:\d{3}){0,3}(?:\.\d+)?", re.ASCII)
# Spreadsheet serial dates from 1982 to 2064. Other programs' day counts are smaller, and are rejected.
_SERIAL = re.compile(r"[345]\d{4}(?:\.0+)?", re.ASCII)
_SERIAL_ZERO = to_day(date(1899, 12, 30))
_ORDERS = ("dmy", "mdy", "ymd")
# From 10:00 UTC, it is already the next day in some time zone. 23:59 marks a day's close.
_EARLIEST_DATE_CHANGE = time(10)
_LAST_MINUTE = time(23, 59)
_EVENING_HOUR = 17
_WEEK_DAYS = 7
_MIN_YEAR_DAYS = 360
_FRIDAY, _SATURDAY, _SUNDAY = 1, 2, 3  # values of `day % 7`; day 0 is a Thursday


class _Timestamp(NamedTuple):
    days: tuple[Day, ...]
    """The day under each of `_ORDERS`, or `MIN_DAY` where that order gives no valid date."""
    time_of_day: time = time()
    is_numeric: bool = False
    """Whether the text has neither a month name nor a leading four-digit year."""


class Dates(NamedTuple):
    days: Days
    seconds: Days
    """The time of day, in seconds since midnight."""


def is_date(text: str) -> bool:
    return max(_parse_timestamp(text).days) > MIN_DAY


def parse_dates(cells: Sequence[str], options: ReadOptions) -> Dates:
    """Parse a date column. Raise `CellError` for an invalid or ambiguous cell."""
    if _ISO_COLUMN.fullmatch("\n".join([*cells, ""])):
        with suppress(ValueError):
            if (days := to_days(cells)).min() > MIN_DAY:
                return Dates(days, np.zeros_like(days))

    stamps_by_text = {text: _parse_timestamp(text) for text in set(cells)}
    timestamps = [stamps_by_text[text] for text in cells]
    days = _resolve_date_order(np.array([timestamp.days for timestamp in timestamps]).T, options)
    steps = np.diff(days)
    # A spreadsheet in another locale converts only some dates, and swaps their day and month.
    is_other_format = [timestamp.is_numeric != timestamps[0].is_numeric for timestamp in timestamps]
    if any(is_other_format) and (steps > 0).any() and (steps < 0).any():
        reason = "differs in format from the first date, and the rows are out of order; use one format"
        raise CellError("date", is_other_format.index(True), reason)

    times = [timestamp.time_of_day for timestamp in timestamps]
    if options.timezone:
        zone = ZoneInfo(options.timezone)
        for row in [row for row, time_of_day in enumerate(times) if time_of_day.tzinfo]:
            local_time = datetime.combine(date(1970, 1, 1) + timedelta(int(days[row])), times[row])
            local_time = local_time.astimezone(zone)
            days[row], times[row] = to_day(local_time.date()), local_time.time()
    seconds = np.array([3600 * value.hour + 60 * value.minute + value.second for value in times])
    # A bar stamped on a Sunday to Thursday evening has its opening time, and belongs to the next day.
    is_evening = (seconds >= 3600 * _EVENING_HOUR) & (seconds % 3600 == 0)
    weekday_counts = np.bincount(days[is_evening] % 7, minlength=7)
    if weekday_counts[_SUNDAY] > 2 * (weekday_counts[_FRIDAY] + weekday_counts[_SATURDAY]):
        return Dates(days + is_evening, seconds)
    _reject_ambiguous_timezone(days, times)
    return Dates(days, seconds)


def _resolve_date_order(candidate_days: Days, options: ReadOptions) -> Days:
    """Return the days under the only date order that is valid for every cell."""
    days_by_order = dict(zip(_ORDERS, candidate_days, strict=True))
    if options.date_order:
        days_by_order = {options.date_order: days_by_order[options.date_order]}
    # With year and day swapped, 15/01/24 and the next date would be a year apart.
    steps = {order: _compute_median_step(days) for order, days in days_by_order.items()}
    if min(steps.values()) <= _WEEK_DAYS:
        days_by_order = {
            order: days for order, days in days_by_order.items() if steps[order] < _MIN_YEAR_DAYS
        }
    valid_orders = {order: days for order, days in days_by_order.items() if days.min() > MIN_DAY}
    if not valid_orders:
        row = int(max(days_by_order.values(), key=lambda days: int((days > MIN_DAY).sum())).argmin())
        order_clause = f" in the order {options.date_order or 'of the other rows'}"
        has_valid_order = candidate_days[:, row].max() > MIN_DAY
        raise CellError("date", row, f"is not a date{order_clause if has_valid_order else ''}")
    first, *others = valid_orders.values()
    if ambiguous_rows := [int((days != first).argmax()) for days in others if (days != first).any()]:
        choices = " or ".join(f'"{order}"' for order in valid_orders)
        raise CellError("date", min(ambiguous_rows), f"is ambiguous; set read.date_order to {choices}")
    return np.array(first)


def _compute_median_step(days: Days) -> float:
    """Return the median number of days between dates. Too few dates count as neither daily nor yearly."""
    steps = [abs(step) for step in np.diff(days[days > MIN_DAY]).tolist() if step]
    return float(np.median(steps)) if len(steps) > 2 else _WEEK_DAYS + 1


def _reject_ambiguous_timezone(days: Days, times: list[time]) -> None:
    """Raise `CellError` if the timestamps may fall on other dates in the exchange's time zone.

    Midnight in Tokyo and the afternoon in New York are both late in the UTC day; only the weekdays
    distinguish them.
    """
    is_within_day = [time() < value.replace(tzinfo=None) < _LAST_MINUTE for value in times]
    zoned_rows = [row for row, value in enumerate(times) if value.tzinfo and is_within_day[row]]
    is_late_in_utc = any(
        not times[row].utcoffset() and times[row].hour >= _EARLIEST_DATE_CHANGE.hour for row in zoned_rows
    )
    weekdays = set((days % 7).tolist())
    weekend_days = weekdays & {_SATURDAY, _SUNDAY}
    is_intraday = len(np.unique(days)) < len({*zip(days.tolist(), map(str, times), strict=True)})
    is_shifted = len(weekend_days) == 1 or (is_late_in_utc and (weekend_days or _FRIDAY not in weekdays))
    if zoned_rows and is_shifted and not is_intraday:
        reason = 'may be another date at the exchange; set read.timezone, such as "Asia/Tokyo" or "UTC"'
        raise CellError("date", zoned_rows[0], reason)


# Cached because a desk's files share their dates, and the daemon reads them again every day.
@lru_cache(maxsize=2**15)
def _parse_timestamp(text: str) -> _Timestamp:
    text = text.strip().lower()
    if epoch := _EPOCH.fullmatch(text):
        utc_time = datetime.fromtimestamp(int(epoch[1]), UTC)
        return _Timestamp((to_day(utc_time.date()),) * 3, utc_time.timetz())
    if _SERIAL.fullmatch(text):
        return _Timestamp((_SERIAL_ZERO + int(text[:5]),) * 3)
    if match := _DATE_PATTERN.fullmatch(text):
        parts = [part for part in match.groups()[:9] if part]
        with suppress(ValueError):
            return _build_timestamp(parts, _parse_time(match))
    return _Timestamp((MIN_DAY,) * 3)


def _build_timestamp(parts: list[str], time_of_day: time) -> _Timestamp:
    first, second, third = parts
    if len(first) == 4 and first.isdigit():
        return _Timestamp((_parse_day(first, second, third),) * 3, time_of_day)
    if not first.isdigit():
        return _Timestamp((_parse_day(third, first, second),) * 3, time_of_day)
    dmy, ymd = _parse_day(third, second, first), _parse_day(first, second, third)
    mdy = _parse_day(third, first, second) if second.isdigit() else dmy
    return _Timestamp((dmy, mdy, ymd), time_of_day, is_numeric=second.isdigit())


def _parse_day(year: str, month: str, day: str) -> Day:
    """Return the day, or `MIN_DAY` if invalid. A two-digit year is the latest that is not in the future."""
    try:
        this_year = datetime.now(UTC).year if len(year) == 2 else 0
        full_year = this_year - (this_year - int(year)) % 100 if this_year else int(year)
        return max(to_day(date(full_year, _MONTH_NUMBERS.get(month) or int(month), int(day))), MIN_DAY)
    except ValueError:
        return MIN_DAY


def _parse_time(match: re.Match[str]) -> time:
    hour = int(match["hour"] or 0)
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    zone = "Z" if (match["zone"] or "").isalpha() else match["zone"] or ""
    return time.fromisoformat(f"{hour:02}:{match['minute'] or '00'}:{match['second'] or '00'}{zone}")
