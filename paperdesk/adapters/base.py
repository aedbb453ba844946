"""The `Source` protocol, its request and response types, and the helpers that all sources share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import stamina

from paperdesk.config.instruments import InstrumentKind, PriceBasis, ReadOptions
from paperdesk.errors import SourceUnavailableError
from paperdesk.market.bars import PRICES, Bars, CorporateAction
from paperdesk.market.calendar import Day, Days, Span, TradingHours
from paperdesk.market.contracts import ContractSpec, Month, Product, get_month_start, step_month, to_month
from paperdesk.market.data import ExchangeLimits
from paperdesk.market.rolls import create_empty_chain

MAX_ATTEMPTS = 3
# A leg can be entered this many months before its own roll, together with a leg that expires earlier.
_ENTRY_LEAD_MONTHS = 2


class RateLimitError(SourceUnavailableError):
    """The source is rate limiting requests. Requesting other symbols would prolong the limit."""


@dataclass(frozen=True)
class ContractStrip:
    """The contracts of one root that an instrument can hold."""

    spec: ContractSpec
    cycle: str
    depth: int
    """The largest `ahead` among the root's legs."""

    @classmethod
    def from_product(cls, product: Product, root: str) -> ContractStrip:
        legs = [leg for leg in product.legs if leg.spec.root == root]
        return cls(legs[0].spec, product.cycle, max(leg.ahead for leg in legs))

    def get_active_span(self, month: Month) -> Span:
        """Return the span from before the earliest roll into `month` to the last day it can be held."""
        first = get_month_start(step_month(month, self.cycle, -1 - self.depth) - _ENTRY_LEAD_MONTHS)
        return Span(first, self.spec.shift_business_days(self.spec.get_deadline(month), -1))

    def iter_months(self, span: Span) -> Iterator[Month]:
        """Yield the contract months whose active span overlaps `span`."""
        month = step_month(to_month(span.first) - 2, self.cycle)
        while (active_span := self.get_active_span(month)).first <= span.last:
            if active_span.last >= span.first:
                yield month
            month = step_month(month, self.cycle)


@dataclass(frozen=True)
class Request:
    symbol: str
    kind: InstrumentKind | Literal["rate"]
    since: Day | None = None
    """The first day to fetch. None requests all history; an empty response then means an unknown symbol."""
    prices: PriceBasis | None = None
    strip: ContractStrip | None = None
    """The futures contracts to fetch. If set, the response is a contract chain."""
    stored_bars: Bars = field(default_factory=create_empty_chain)
    """The latest stored bars of the contract chain, from which price estimates continue."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """Shared by one cycle's requests to a source, so that a wide file or a common leg is fetched once."""
    name: str = ""
    """The symbol to look up in a table that has several instruments."""
    read_options: ReadOptions = field(default_factory=ReadOptions)
    frame: Any = None
    """The pandas DataFrame to read instead of a file."""
    is_live: bool = False
    """Whether the request comes from a live desk, which can wait for an unfinished file."""
    currency: str | None = None
    """The instrument's `currency` setting, which can state that a file's prices are in pence."""


class Ambiguity(NamedTuple):
    """A bar that has several readings. It and later bars are withheld until its day has a correction."""

    day: Day
    reason: str
    """A clause such as "its dividend of 150 is far larger than the fall in price"."""
    answers: dict[str, str]
    """The meaning of each `corrections` entry that resolves it, by the entry's keys, such as "split = 5"."""
    is_split_assumed: bool = False
    """Whether the feed's split on `day` is only one reading, which a `dividend` entry replaces."""


@dataclass(frozen=True)
class Feed:
    """A source's response, up to the present. The last bar is unfinished until `hours` has closed."""

    bars: Bars
    hours: TradingHours
    actions: list[CorporateAction] = field(default_factory=list)
    currency: str | None = None
    has_implicit_holidays: bool = False
    """Whether a session skipped between two bars can be a holiday rather than a missing bar."""
    open_days: Days | None = None
    """For a contract chain, the days on which every root traded."""
    complete_days: Days | None = None
    """The subset of `open_days` on which no near contract's bar is still pending."""
    is_financed: bool = False
    """Whether the cost of financing is deducted from the estimated contracts."""
    ambiguities: list[Ambiguity] = field(default_factory=list)
    lag_days: int = 0
    """The number of sessions by which the source usually publishes a bar late."""
    blank_days: list[Day] = field(default_factory=list)
    """The days that the source lists without a close."""
    response_time: datetime | None = None
    """The time of the response, by the server's clock."""
    quote_time: datetime | None = None
    """The time of the latest trade."""
    reports_splits: bool = False
    """Whether a split would be among `actions`, or would not show in the prices."""
    delist_after_days: int = 0
    """Ingestion copies it from the settings. It is 0 for futures, and if the source has failed."""
    exchange_limits: ExchangeLimits | None = None
    """None leaves the stored limits in effect."""
    sources: dict[str, str] = field(default_factory=dict)
    """The configured source of the bars, by futures root or under "". Ingestion sets it and the next two."""
    fallback_reason: str = ""
    """Why the primary source was not used, if a fallback was."""
    failure: str = ""
    """Why no source was usable, if a live desk continues regardless."""


class Source(Protocol):
    def fetch_feed(self, request: Request) -> Feed:
        """Return the feed for `request`.

        Raise `SourceUnavailableError` if there is no usable response, and `InputError` if the request can
        never succeed.
        """


def call_with_retries[T](attempt: Callable[[], T]) -> T:
    """Call `attempt` up to `MAX_ATTEMPTS` times, with backoff, while it raises `SourceUnavailableError`.

    A `RateLimitError` is not retried, because a quota outlasts the backoff.
    """

    def is_retryable(error: BaseException) -> bool:
        return isinstance(error, SourceUnavailableError) and not isinstance(error, RateLimitError)

    # Retries are not logged, because the caller reports the last failure.
    stamina.instrumentation.set_on_retry_hooks([])
    retry = stamina.retry(on=is_retryable, attempts=MAX_ATTEMPTS, timeout=None, wait_initial=1.0)
    return retry(attempt)()


def parse_response_time(headers: Any) -> datetime | None:
    """Return the time in the HTTP header `Date`, or None if it is missing or invalid."""
    try:
        return parsedate_to_datetime(headers.get("Date") or headers.get("date")).replace(tzinfo=UTC)
    except TypeError, ValueError:
        return None


def select_valid_bars(bars: Bars, allow_negative: bool = False) -> Bars:
    """Drop bars without a valid close, and replace other invalid prices with NaN.

    Futures prices need `allow_negative`. Zero is always invalid, because it means that nothing traded.
    """
    prices = {
        name: np.where(bars[name] != 0 if allow_negative else bars[name] > 0, bars[name], np.nan)
        for name in PRICES
    }
    return bars.assign_columns(prices).take_rows(np.isfinite(prices["close"]))


def select_usable_bars(request: Request, bars: Bars) -> Bars:
    """Return the usable bars of a single series. Any finite value is a valid interest rate."""
    return bars.take_rows(np.isfinite(bars["close"])) if request.kind == "rate" else select_valid_bars(bars)
