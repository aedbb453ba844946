"""Validating a configuration and summarizing its sources, without trading or a state directory."""

from dataclasses import dataclass, field
from datetime import datetime

from paperdesk.adapters.base import Feed
from paperdesk.bus.factory import require_device
from paperdesk.config.instruments import InstrumentSettings
from paperdesk.config.loading import Config
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.errors import InputError, PaperdeskError
from paperdesk.ingest.fetch import Fetcher
from paperdesk.ingest.validation import find_gaps, get_split_risk, validate_bars
from paperdesk.ledger.inputs import RecentInputs
from paperdesk.logs import ProgressCallback
from paperdesk.market.calendar import MIN_DAY, Days, Span, TradingHours, format_day


@dataclass(frozen=True)
class SourceSummary:
    """The date range, counts and defects of one instrument's source."""

    name: str
    first_date: str
    last_date: str
    bar_count: int
    dividend_count: int = 0
    split_count: int = 0
    gaps: list[str] = field(default_factory=list)
    """Sorted by length, longest first."""
    suspects: list[str] = field(default_factory=list)


def check_sources(
    config: Config, now: datetime, progress: ProgressCallback
) -> tuple[list[SourceSummary], list[PaperdeskError]]:
    """Return the summaries of the sources that respond, and the errors of all others.

    An invalid setting or strategy raises.
    """
    settings = ResolvedConfig.from_config(config).settings
    require_device(config.settings.daemon)
    grace_days = config.settings.daemon.grace_days
    fetcher = Fetcher(settings, config.directory, frames=config.frames)
    errors: list[PaperdeskError] = []
    requester = fetcher.create_checking_requester(errors.append)
    summaries = []
    instruments = settings.get_fetched_instruments()
    for index, (name, instrument) in enumerate(instruments.items()):
        progress(f"Checking {name}", index / len(instruments))
        try:
            feed = fetcher.fetch_instrument(name, RecentInputs(), requester)
            summaries.append(_summarize_feed(name, feed, now, grace_days, instrument))
        except PaperdeskError as error:
            errors.append(error)
    for query in fetcher.list_series_queries(None):
        try:
            if bars := requester(query).bars:
                summaries.append(
                    SourceSummary(
                        query.setting, format_day(bars.days[0]), format_day(bars.days[-1]), len(bars)
                    )
                )
        except PaperdeskError as error:
            errors.append(error)
    progress("Checked", 1)
    return summaries, errors


def _summarize_feed(
    name: str, feed: Feed, now: datetime, grace_days: float, instrument: InstrumentSettings
) -> SourceSummary:
    last_closed_day = feed.hours.get_last_closed_day(now)
    bars = feed.bars.select_span(Span(MIN_DAY, last_closed_day))
    days = bars.days if feed.open_days is None else feed.open_days[feed.open_days <= last_closed_day]
    if not len(days):
        raise InputError(f"instruments.{name}: its source has no finished bar")
    split_risk = get_split_risk(instrument, feed)
    validated = validate_bars(
        feed, RecentInputs(), instrument.corrections, Span(MIN_DAY, last_closed_day), split_risk
    )
    action_kinds = [action.kind for action in validated.actions]
    suspects = [
        " ".join(filter(None, [format_day(bar.day), bar.contract])) + f": {bar.reason}"
        for bar in validated.suspects
    ]
    max_holiday_days = grace_days if feed.has_implicit_holidays and not feed.hours.weekends else 0
    return SourceSummary(
        name,
        format_day(days[0]),
        format_day(days[-1]),
        len(days),
        action_kinds.count("dividend"),
        action_kinds.count("split"),
        _describe_gaps(days, feed.hours, max_holiday_days),
        suspects,
    )


def _describe_gaps(days: Days, hours: TradingHours, max_holiday_days: float) -> list[str]:
    """Describe each run of missing bars, except those after which bars resume within `max_holiday_days`."""
    gaps = find_gaps(days, hours, Span(int(days[0]), int(days[-1])), max_holiday_days)
    return [
        f"{format_day(gap[0])} to {format_day(gap[-1])}: {len(gap)} bars are missing"
        if len(gap) > 1
        else f"{format_day(gap[0])}: the bar is missing"
        for gap in sorted(gaps, key=len, reverse=True)
    ]
