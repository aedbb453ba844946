"""The source for Yahoo Finance, through yfinance."""

import logging
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import yfinance
from yfinance.exceptions import YFPricesMissingError, YFRateLimitError, YFTzMissingError

from paperdesk.adapters.adjustments import (
    add_capital_gains,
    extract_actions,
    find_implausible_dividends,
    rescale_prices,
    undo_restated_splits,
)
from paperdesk.adapters.base import (
    ContractStrip,
    Feed,
    RateLimitError,
    Request,
    call_with_retries,
    select_usable_bars,
    select_valid_bars,
)
from paperdesk.adapters.estimates import FINANCED_ROOTS, estimate_contracts
from paperdesk.adapters.futures import get_root_aliases, require_expiry_dates
from paperdesk.adapters.yahoo_calendars import get_trading_hours
from paperdesk.adapters.yahoo_quotes import EveningQuoteFilter, is_future
from paperdesk.adapters.yahoo_session import prepare_session
from paperdesk.errors import InputError, SourceUnavailableError
from paperdesk.market.bars import OHLCV, Bars, create_empty_bars, merge_by_day
from paperdesk.market.calendar import Day, Span, TradingHours, format_day, to_days
from paperdesk.market.contracts import step_month
from paperdesk.market.currencies import to_main_unit
from paperdesk.market.rolls import create_empty_chain, to_contract_chain

# Yahoo updates the latest futures bar until midnight. The NYSE calendar matches its bars best.
_FUTURES_HOURS = TradingHours("America/New_York", calendar="XNYS", until_midnight=True)
# A contract is requested until this many days after its expiry.
_RETENTION_DAYS = 10
_MAX_HOLIDAY_DAYS = 10
_TREASURY_BILL_SYMBOL = "^IRX"
_NO_DATA_REASONS = ("No data found", "Data doesn't exist")
_COLUMNS = {name: name.title() for name in OHLCV} | {"dividend": "Dividends", "split": "Stock Splits"}


class YahooSource:
    def __init__(self, session: Any = None) -> None:
        self._session = prepare_session(session)
        self._response_time: datetime | None = None
        # By default, yfinance returns an empty frame for both an outage and an unknown symbol.
        yfinance.config.debug.hide_exceptions = False
        logging.getLogger("yfinance").setLevel(logging.CRITICAL)

    def fetch_feed(self, request: Request) -> Feed:
        if request.strip:
            return self._fetch_contract_chain(request, request.strip)
        response = self._fetch_series(request.symbol, request.since, request.cache)
        if response is None:
            return Feed(create_empty_bars(), TradingHours(weekends=request.kind == "crypto"))
        source_bars, metadata = response
        if is_future(request.symbol, metadata):
            raise InputError(
                f'{request.symbol} is a future; set kind = "future", or its roll gaps would count as profit'
            )
        currency = metadata["currency"]
        main_currency, unit = to_main_unit(currency)
        # The response extends to the present, so it lists every split that its prices are adjusted for.
        raw_bars, ambiguities = undo_restated_splits(
            self._convert_dividends(source_bars, currency, request), request.stored_bars, unit
        )
        bars, actions = rescale_prices(
            select_usable_bars(request, raw_bars.select_columns(OHLCV)), extract_actions(raw_bars), unit
        )
        is_mutual_fund = metadata["instrumentType"] == "MUTUALFUND"
        quote_time = None if is_mutual_fund else metadata.get("regularMarketTime")
        return Feed(
            bars,
            get_trading_hours(metadata),
            actions,
            main_currency,
            ambiguities=ambiguities + find_implausible_dividends(bars, actions),
            lag_days=int(is_mutual_fund),
            blank_days=source_bars.days[np.isnan(source_bars["close"])].tolist(),
            response_time=self._response_time,
            quote_time=quote_time and quote_time.to_pydatetime(),
            reports_splits=True,
        )

    def _convert_dividends(self, bars: Bars, quote_currency: str | None, request: Request) -> Bars:
        """Convert foreign-currency dividends to `quote_currency`, at the last rate before each ex-date."""
        dividends = bars["dividend"].copy()
        major_currency, quote_unit = to_main_unit(quote_currency)
        for dividend_currency in (
            sorted(set(bars["dividend_currency"].tolist()) - {"", quote_currency, major_currency})
            if major_currency
            else []
        ):
            rows = bars["dividend_currency"] == dividend_currency
            base_currency, dividend_unit = to_main_unit(dividend_currency)
            pair = f"{base_currency}{major_currency}=X"
            response = self._fetch_series(pair, int(bars.days[rows][0]) - _MAX_HOLIDAY_DAYS, request.cache)
            if not (rates := select_valid_bars(response[0]) if response else None):
                raise SourceUnavailableError(
                    f"{request.symbol} pays dividends in {dividend_currency}, and Yahoo has no {pair}"
                )
            unit_factor = dividend_unit / quote_unit
            dividends[rows] *= (
                rates["close"][np.maximum(rates.find_latest_rows(bars.days[rows] - 1), 0)] * unit_factor
            )
        return bars.assign_columns({"dividend": dividends})

    def _fetch_contract_chain(self, request: Request, strip: ContractStrip) -> Feed:
        """Return the contracts that Yahoo still serves, and estimates of the expired ones that it removed."""
        spec = strip.spec
        stored_bars = request.stored_bars
        if not spec.yahoo:
            raise InputError(
                f"Yahoo has no contracts of {spec.root}; use a file, or give the root a `yahoo` suffix"
            )
        require_expiry_dates(spec)
        if request.symbol.upper() not in [f"{root}=F" for root in get_root_aliases(spec)]:
            raise InputError(
                f'the source of root {spec.root} should be "yahoo:{spec.root}=F", '
                f'not "yahoo:{request.symbol}"'
            )
        response = self._fetch_series(request.symbol, request.since, request.cache)
        # A nonpositive front price is a squeeze at expiry, and is no estimate for later months.
        front = select_valid_bars(response[0]) if response else create_empty_bars()
        if not front:
            return Feed(create_empty_chain(), _FUTURES_HOURS)

        latest_day = int(front.days[-1])
        parts = []
        estimated_months = []
        # Later months than this cannot be held or rolled into yet, and Yahoo may not list them.
        nearest_month = next(strip.iter_months(Span(latest_day, latest_day)))
        last_required_month = step_month(nearest_month, strip.cycle, 1 + strip.depth)
        for month in strip.iter_months(Span(int(stored_bars.days.max(initial=front.days[0])), latest_day)):
            contract = spec.format_contract(month)
            active_span = strip.get_active_span(month)
            days_since_expiry = latest_day - spec.get_last_trade_day(month)
            is_estimated = (stored_bars["estimated"][stored_bars["contract"] == contract] == 1).any()
            # Switching from estimated to real prices would book the estimation error as profit.
            if days_since_expiry > _RETENTION_DAYS or is_estimated:
                estimated_months.append(month)
            elif contract_response := self._fetch_series(
                f"{contract}.{spec.yahoo}",
                max(active_span.first, request.since or active_span.first),
                request.cache,
                is_required=days_since_expiry < 0 and month <= last_required_month,
            ):
                bars = select_valid_bars(contract_response[0], allow_negative=True)
                parts.append(to_contract_chain(bars.take_rows(bars.days >= active_span.first), contract))
            elif days_since_expiry >= 0:
                estimated_months.append(month)

        rates = None
        if estimated_months and spec.root in FINANCED_ROOTS:
            first_day = int(front.days[0]) - _MAX_HOLIDAY_DAYS
            if rate_response := self._fetch_series(_TREASURY_BILL_SYMBOL, first_day, request.cache):
                rates = rate_response[0].take_rows(np.isfinite(rate_response[0]["close"]))
        estimates = estimate_contracts(front, estimated_months, strip, stored_bars, rates)
        return Feed(
            merge_by_day([estimates, *parts]),
            _FUTURES_HOURS,
            is_financed=bool(rates),
            response_time=self._response_time,
        )

    def _fetch_series(
        self, symbol: str, since: Day | None, cache: dict[Any, Any], *, is_required: bool = False
    ) -> tuple[Bars, Any] | None:
        """Return the bars of `symbol` as Yahoo lists them and its metadata, or None if there are none.

        Raise `InputError` instead if `since` is None, because the symbol is then unknown. If
        `is_required`, a response without bars is retried, and then raises `SourceUnavailableError`.
        """

        def request_history() -> tuple[pd.DataFrame, Any] | None:
            history = self._request_history(symbol, since)
            if history is None and is_required:
                raise SourceUnavailableError(f"Yahoo has no prices for {symbol}, which has not expired")
            return history

        if (symbol, since) not in cache:
            cache[symbol, since] = call_with_retries(request_history)
        response = cache[symbol, since]
        if response is None:
            if since is None:
                raise InputError(f"Yahoo has no prices for the symbol {symbol!r}")
            return None
        frame, metadata = response
        days = to_days(pd.DatetimeIndex(frame.index).tz_localize(None).to_numpy())
        columns = {name: frame[title].to_numpy(np.float64) for name, title in _COLUMNS.items()}
        columns["dividend"] = add_capital_gains(
            columns["dividend"], np.asarray(frame.get("Capital Gains", 0.0))
        )
        return Bars(days, columns | {"dividend_currency": frame["Dividend Currency"].to_numpy(str)}), metadata

    def _request_history(self, symbol: str, since: Day | None) -> tuple[pd.DataFrame, Any] | None:
        """Request the history of `symbol` once. Return None if Yahoo reports that it has no data."""
        # yfinance caches responses, including failures, for the lifetime of the process.
        yfinance.data.YfData.cache_get.cache_clear()
        ticker = yfinance.Ticker(symbol, session=self._session)
        ticker._lazy_load_price_history()._data = client = EveningQuoteFilter(ticker._data, symbol)
        date_range = {"period": "max"} if since is None else {"start": format_day(since)}
        try:
            try:
                frame = ticker.history(**date_range, auto_adjust=False, keepna=True)
            except YFTzMissingError:
                # This error omits Yahoo's reason. A request without dates needs no time zone and reports it.
                ticker.history(period="5d")
                raise
        except YFPricesMissingError as error:
            reason = error.yahoo_reason or ""
            if reason.startswith(_NO_DATA_REASONS) or "symbol" in ticker.history_metadata:
                return None
            raise SourceUnavailableError(
                f"Yahoo's response for {symbol} was not price data{reason and ': '}{reason}"
            ) from error
        except YFRateLimitError as error:
            raise RateLimitError("Yahoo is limiting requests (HTTP 429)") from error
        except (ValueError, LookupError, TypeError) as error:
            raise SourceUnavailableError(f"Yahoo's response for {symbol} was not price data") from error
        except Exception as error:  # the transport's errors share no base class with yfinance's
            raise SourceUnavailableError(f"Yahoo did not answer ({type(error).__name__})") from error
        self._response_time = client.response_time
        if frame.empty:
            return None
        frame = _restore_action_dates(frame, ticker._price_history)
        # `history` omits the dividend currency, and the public accessor downloads all history again.
        currencies: Any = pd.DataFrame(ticker._price_history._dividends).get("currency", pd.Series())
        currency_by_date = {timestamp.date(): name for timestamp, name in currencies.dropna().items()}
        frame["Dividend Currency"] = (
            [currency_by_date.get(day, "") for day in pd.DatetimeIndex(frame.index).date]
            if currency_by_date
            else ""
        )
        return frame, ticker.history_metadata


def _restore_action_dates(frame: pd.DataFrame, history: Any) -> pd.DataFrame:
    """Give each action a row on its own date. yfinance moves one whose row is missing to the previous row."""
    for title, actions, aggregate in [
        ("Dividends", history._dividends, "sum"),
        ("Capital Gains", history._capital_gains, "sum"),
        ("Stock Splits", history._splits, "prod"),
    ]:
        if len(actions) and title in frame:
            values = pd.DataFrame(actions)[title]
            dates = pd.DatetimeIndex(values.index).tz_localize(None).normalize()
            other_columns = frame.drop(columns=title).tz_localize(None)
            other_columns.index = pd.DatetimeIndex(other_columns.index).normalize()
            frame = other_columns.join(values.groupby(dates).agg(aggregate), how="outer")
    return frame
