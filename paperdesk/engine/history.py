"""What a ledger's configuration changes mean for its books, instruments and models."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from paperdesk.config.base import list_sources
from paperdesk.config.history import ConfigVersion, get_start_day, merge_settings
from paperdesk.config.instruments import InstrumentSettings
from paperdesk.config.settings import BookSettings, Settings
from paperdesk.execution.broker import BrokerSettings, FeeSchedule
from paperdesk.execution.funding import FundingPlan
from paperdesk.execution.inputs import VolumeUnit
from paperdesk.market.calendar import MIN_DAY, Day, Span
from paperdesk.market.fx import merge_pairs
from paperdesk.portfolio.loading import BUILT_IN_STRATEGIES

REMOVAL_GRACE_DAYS = 7
"""An instrument's bars are stored for this many days after its removal, so that its sale fills normally."""
MAX_DAY = 10**9


@dataclass(frozen=True)
class ConfigHistory:
    """It reads settings and loads no user's strategy. Methods about a book refer to the last version."""

    versions: list[ConfigVersion]

    @property
    def start(self) -> Day:
        return get_start_day(self.versions)

    def truncate_at(self, day: Day) -> ConfigHistory:
        """Return the history of the versions that have taken effect by `day`."""
        return ConfigHistory([version for version in self.versions if version.first_day <= day])

    def get_instrument_windows(self, first_day: Day, withheld_names: Collection[str]) -> dict[str, Span]:
        """Return the days on which each instrument or pair is required, if they extend to `first_day`.

        A removed instrument in `withheld_names` stays required, because its sale needs a valid bar.
        """
        windows: dict[str, Span] = {}
        last_days = [*(version.first_day + REMOVAL_GRACE_DAYS for version in self.versions[1:]), MAX_DAY]
        for version, last_day in zip(self.versions, last_days, strict=True):
            for name in (*version.settings.instruments, *version.settings.fx):
                end_day = MAX_DAY if name in withheld_names else last_day
                if end_day >= first_day:
                    windows[name] = Span(
                        windows[name].first if name in windows else version.first_day, end_day
                    )
        return windows

    def get_strategy_start_day(self, book: str) -> Day:
        """Return the day on which the strategy began with no state. An edit of its file keeps the state."""
        return self._find_last_change(lambda version: _get_strategy_identity(version.settings, book))

    def get_rebalance_origin(self, book: str) -> Day:
        """Return the day from which the book's rebalance days are counted."""

        def get_rule(version: ConfigVersion) -> int | str | None:
            book_settings = version.settings.books.get(book)
            return (book_settings.rebalance or book_settings.rebalance_every) if book_settings else None

        return max(self.start, self.get_strategy_start_day(book), self._find_last_change(get_rule))

    def get_agent_change_day(self, book: str) -> Day:
        """Return the day of the last change to any input of the training of the book's agents."""

        def get_training_inputs(version: ConfigVersion) -> Any:
            if book not in (settings := version.settings).books:
                return None
            costs = settings.get_costs(book)
            trading = (
                costs.per_trade.tolist(),
                costs.terms[:, 2:].tolist(),
                costs.borrow.tolist(),
                settings.books[book].fill,
            )
            return settings.seed, settings.signals.model_dump(), version.sources.get(book), trading

        return max(self.get_strategy_start_day(book), self._find_last_change(get_training_inputs))

    def get_model_change_day(self, model: str) -> Day:
        return self._find_last_change(
            lambda version: (version.settings.seed, getattr(version.settings.signals, model).model_dump())
        )

    def build_broker_settings(self, book: str) -> BrokerSettings:
        """`book` is in the last version or in an earlier one."""
        latest_settings, merged_settings = self.versions[-1].settings, merge_settings(self.versions)
        current_names = _get_book_instruments(latest_settings, book)
        removal_deadlines = {
            name: next_version.first_day + REMOVAL_GRACE_DAYS
            for version, next_version in pairwise(self.versions)
            for name in _get_book_instruments(version.settings, book)
            if name not in current_names
        }
        names = [*current_names, *removal_deadlines]

        def include_removed_instruments(settings: Settings) -> Settings:
            book_settings = settings.books.get(book, merged_settings.books[book])
            books = {book: book_settings.model_copy(update={"instruments": names})}
            instruments = merged_settings.instruments | settings.instruments
            return merged_settings.model_copy(update={"books": books, "instruments": instruments})

        @cache
        def build_fee_schedule(version_count: int) -> FeeSchedule:
            settings = merge_settings(self.versions[:version_count])
            fixed_rate = None if isinstance(settings.cash_rate, str) else settings.cash_rate
            return FeeSchedule(
                include_removed_instruments(settings).get_costs(book),
                fixed_rate,
                settings.books.get(book, merged_settings.books[book]).interest_on_short_proceeds,
            )

        all_close_fill_indices = include_removed_instruments(merged_settings).get_close_fill_indices(book)
        close_fill_indices = {index for index in all_close_fill_indices if index >= len(current_names)}
        if current_names:
            close_fill_indices |= latest_settings.get_close_fill_indices(book)
        book_settings, products = merged_settings.books[book], merged_settings.get_products()
        return BrokerSettings(
            book=book,
            currency=book_settings.currency,
            opening_cash=book_settings.cash,
            fill_rule=book_settings.fill,
            reinvests_dividends=book_settings.dividends == "reinvest",
            instruments=names,
            lot_sizes=np.array([merged_settings.instruments[name].lot for name in names], dtype=float),
            order_limits=include_removed_instruments(merged_settings).get_order_limits(book),
            volume_units=[_get_volume_unit(merged_settings.instruments[name]) for name in names],
            get_fee_schedule=lambda day: build_fee_schedule(len(self.truncate_at(day).versions)),
            products={index: product for index, name in enumerate(names) if (product := products[name])},
            close_fill_indices=frozenset(close_fill_indices),
            removal_deadlines=removal_deadlines,
            funding=_build_funding_plan(book_settings, names, is_active=bool(current_names)),
            currencies={name: code for name in names if (code := merged_settings.get_currency(name))},
            fx_pairs=merge_pairs([version.settings.fx for version in self.versions]),
        )

    def _find_last_change(self, get_key: Callable[[ConfigVersion], Any]) -> Day:
        """Return the first day of the last version whose key differs from its predecessor's, or `MIN_DAY`."""
        change_days = [new.first_day for old, new in pairwise(self.versions) if get_key(old) != get_key(new)]
        return max(change_days, default=MIN_DAY)


def _build_funding_plan(book: BookSettings, instruments: list[str], is_active: bool) -> FundingPlan:
    plan = FundingPlan()
    if book.positions:
        plan = FundingPlan(np.array([book.positions.get(name, 0.0) for name in instruments]))
    if book.deposit and is_active:
        plan = plan._replace(deposit=book.deposit.amount, deposit_period=book.deposit.every)
    return plan


def _get_volume_unit(instrument: InstrumentSettings) -> VolumeUnit:
    """An exchange counts coins, Yahoo counts their value, and a table of coin prices may count either."""
    if instrument.kind != "crypto":
        return "units"
    units = {_get_crypto_volume_unit(source) for source in list_sources(instrument.source)}
    return units.pop() if len(units) == 1 else "unknown"


def _get_crypto_volume_unit(source: str) -> VolumeUnit:
    scheme = source.partition(":")[0]
    return "currency" if scheme == "yahoo" else "unknown" if scheme in ("file", "frame", "https") else "units"


def _get_book_instruments(settings: Settings, book: str) -> list[str]:
    return settings.get_instruments(book) if book in settings.books else []


def _get_strategy_identity(settings: Settings, book: str) -> Any:
    if (book_settings := settings.books.get(book)) is None:
        return None
    params = book_settings.params
    if strategy_class := BUILT_IN_STRATEGIES.get(book_settings.strategy):
        # A later release stores parameters that an earlier one lacked, and their defaults are no change.
        params = strategy_class.from_table(params, f"books.{book}.params").model_dump()
    return book_settings.strategy, params, settings.get_instruments(book)
