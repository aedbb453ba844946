"""The tables of `paperdesk.toml`, with their defaults and bounds."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, field_validator, model_validator

from paperdesk.config.base import (
    BarCount,
    Bps,
    Currency,
    Date,
    Multiple,
    Name,
    Percent,
    Rate,
    StrictModel,
    format_unknown_name,
)
from paperdesk.config.instruments import InstrumentSettings, OrderValue, VolumeShare
from paperdesk.config.models import SignalSettings
from paperdesk.config.monitoring import AlertSettings, DashboardSettings
from paperdesk.config.pairs import PairName, PairSettings
from paperdesk.config.roots import RootName, RootSettings, read_built_in_roots
from paperdesk.market import contracts
from paperdesk.market.bars import Floats
from paperdesk.market.calendar import RebalancePeriod
from paperdesk.market.contracts import MONTH_CODES, Product
from paperdesk.market.costs import Costs
from paperdesk.market.currencies import FIAT_DECIMALS, split_pair, to_main_unit
from paperdesk.market.orders import FillRule, OrderLimits

OPERATIONAL_TABLES = {"daemon", "alerts", "dashboard"}
"""The tables that control how a desk is operated and do not affect its ledger."""


_RISK_MANAGED_STRATEGIES = ("art-drl", "nepo", "single-agent")
# For each optional risk rule: its keys, and the value that turns it off.
_OPTIONAL_RISK_RULES = (
    ({"regime_window", "regime_scale"}, {"regime_scale": 1.0}),
    ({"max_drawdown", "cooldown"}, {"max_drawdown": 1.0}),
    ({"band"}, {"band": 0.0}),
)


def _validate_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ValueError('should be "auto", "cpu", "cuda" or "cuda:N"')
    return device


class RiskSettings(StrictModel):
    enabled: bool = True
    regime_window: BarCount = Field(20, ge=2)
    regime_scale: float = Field(0.5, ge=0, le=1)
    max_weight: Multiple = Field(1.0, gt=0)
    max_gross: Multiple = Field(1.0, gt=0)
    max_margin: float = Field(0.5, gt=0, le=1)
    max_drawdown: float = Field(0.25, gt=0, le=1)
    cooldown: BarCount = Field(21, ge=1)
    band: float = Field(0.05, ge=0, le=0.5)


class DepositSettings(StrictModel):
    amount: float = Field(ge=-1e12, le=1e12)
    every: Literal["week", "month", "quarter", "year"] = "month"


class BookSettings(StrictModel):
    strategy: str
    params: dict[str, Any] = Field(default_factory=dict)
    instruments: list[str] | None = Field(None, min_length=1)
    rebalance: RebalancePeriod | None = None
    rebalance_every: BarCount | None = Field(None, ge=1)
    cash: float = Field(1_000_000, ge=0, le=1e12)
    positions: dict[str, Annotated[float, Field(ge=-1e15, le=1e15)]] = Field(default_factory=dict)
    deposit: DepositSettings | None = None
    currency: Currency = "USD"
    fee_bps: Bps | None = None
    fee_min: OrderValue | None = None
    fee_per_unit: OrderValue | None = None
    slippage_bps: Bps | None = None
    borrow_rate: Percent | None = None
    interest_on_short_proceeds: bool = False
    max_volume_share: VolumeShare | None = None
    min_order_value: OrderValue | None = None
    fill: FillRule = "next"
    dividends: Literal["reinvest", "cash"] = "reinvest"
    benchmark: str | None = None
    """An instrument or another book. None means equal weights of the book's instruments."""
    risk: RiskSettings = Field(default_factory=RiskSettings)

    @model_validator(mode="before")
    @classmethod
    def _turn_off_unrequested_risk_rules(cls, table: Any) -> Any:
        """A strategy does what its name says, so the optional rules are on only where the book asks."""
        if not isinstance(table, dict) or table.get("strategy") in _RISK_MANAGED_STRATEGIES:
            return table
        risk = table.get("risk", {})
        if not isinstance(risk, dict) or risk.get("enabled") is True:
            return table
        for keys, off_values in _OPTIONAL_RISK_RULES:
            if keys.isdisjoint(risk):
                risk = risk | off_values
        return table | {"risk": risk}

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.rebalance and self.rebalance_every:
            raise ValueError("`rebalance` and `rebalance_every` are both set; remove one")
        return self


class DaemonSettings(StrictModel):
    """Operational settings. They are not stored in the ledger and may change at any time."""

    redis_url: str | None = Field(None, repr=False)
    workers: int = Field(1, ge=0, le=64)
    device: Annotated[str, AfterValidator(_validate_device)] = "auto"
    settle_minutes: float = Field(30, ge=0, le=1440)
    retry_minutes: float = Field(15, gt=0, le=1440)
    grace_days: float = Field(4, ge=0, le=365)
    strategy_seconds: float = Field(60, gt=0, le=86_400)
    fit_minutes: float = Field(120, gt=0, le=10_080)


class Settings(StrictModel):
    start: Date | None = None
    seed: int = 0
    cash_rate: Rate = 0.0
    instruments: dict[Name, InstrumentSettings] = Field(min_length=1, max_length=5000)
    books: dict[Name, BookSettings] = Field(min_length=1)
    fx: dict[PairName, PairSettings] = Field(default_factory=dict)
    roots: dict[RootName, RootSettings] = Field(default_factory=dict)
    signals: SignalSettings = Field(default_factory=SignalSettings)
    daemon: DaemonSettings = Field(default_factory=DaemonSettings)
    alerts: AlertSettings = Field(default_factory=AlertSettings)
    dashboard: DashboardSettings = Field(default_factory=DashboardSettings)

    @field_validator("roots", mode="before")
    @classmethod
    def _amend_built_in_roots(cls, roots: Any) -> Any:
        if not isinstance(roots, dict):
            return roots
        built_in_roots = read_built_in_roots()
        return {
            name: built_in_roots.get(name, {}) | table if isinstance(table, dict) else table
            for name, table in roots.items()
        }

    @model_validator(mode="after")
    def _resolve_roots(self) -> Self:
        """Copy the built-in roots in use into `roots`, so that the ledger stores their specifications."""
        for name, instrument in self.instruments.items():
            for leg in instrument.contract_legs:
                if leg.root not in self.roots and leg.root not in read_built_in_roots():
                    message = format_unknown_name("root", leg.root, [*read_built_in_roots(), *self.roots])
                    raise ValueError(f"instruments.{name}: {message}")
                if leg.root not in self.roots:
                    self.roots[leg.root] = RootSettings.model_validate(read_built_in_roots()[leg.root])
        for name, product in self.get_products().items():
            if product and not (
                product.cycle and all(set(product.cycle) <= set(leg.spec.listed) for leg in product.legs)
            ):
                raise ValueError(f"instruments.{name}: set `months` to months that every leg lists")
        return self

    @model_validator(mode="after")
    def _check_leg_currencies(self) -> Self:
        for name, instrument in self.instruments.items():
            currencies = sorted({self.roots[leg.root].currency for leg in instrument.contract_legs})
            if len(currencies) > 1 and not instrument.currency:
                raise ValueError(f"instruments.{name}: its legs are in {' and '.join(currencies)}; use one")
        return self

    @model_validator(mode="after")
    def _check_book_instruments(self) -> Self:
        for book in self.books:
            names = self.get_instruments(book)
            for name in names:
                if name not in self.instruments:
                    message = format_unknown_name("instrument", name, self.instruments)
                    raise ValueError(f"books.{book}.instruments: {message}")
            if len(set(names)) < len(names):
                raise ValueError(f"books.{book}.instruments: an instrument is listed twice")
        return self

    @model_validator(mode="after")
    def _check_benchmarks(self) -> Self:
        for name, book in self.books.items():
            if (benchmark := book.benchmark) is None:
                continue
            if benchmark not in self.books:
                if benchmark in self.instruments:
                    continue
                reason = format_unknown_name(
                    "book or instrument", benchmark, [*self.instruments, *self.books]
                )
            elif benchmark in self.instruments:
                reason = f"{benchmark} names both an instrument and a book; rename one of them"
            elif benchmark == name:
                reason = "a book cannot be its own benchmark; name an instrument or another book"
            elif (currency := self.books[benchmark].currency) != book.currency:
                reason = f"{benchmark} is in {currency}; name an instrument or a book in {book.currency}"
            else:
                continue
            raise ValueError(f"books.{name}.benchmark: {reason}")
        return self

    @model_validator(mode="after")
    def _check_opening_balances(self) -> Self:
        for name, book in self.books.items():
            if book.cash < 0.01 and not any(quantity > 0 for quantity in book.positions.values()):
                raise ValueError(f"books.{name}.cash: should be at least 0.01 in a book without `positions`")
            for instrument in book.positions:
                if instrument not in self.get_instruments(name):
                    message = format_unknown_name("instrument", instrument, self.get_instruments(name))
                    raise ValueError(f"books.{name}.positions: {message}")
                if self.instruments[instrument].contract_legs:
                    raise ValueError(
                        f"books.{name}.positions: {instrument} is a future or a spread, and has no value to "
                        "transfer; let the strategy open it"
                    )
        return self

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        pairs: dict[frozenset[str], str] = {}
        for name in self.fx:
            if name in self.instruments:
                raise ValueError(f"fx.{name}: an instrument has the same name; rename the instrument")
            if (other := pairs.setdefault(frozenset(split_pair(name)), name)) != name:
                raise ValueError(f"fx.{name}: {other} converts the same currencies; remove one of them")
        return self

    def get_currency(self, instrument: str) -> str | None:
        """Return the currency of an instrument's stored prices, or None if only its source can state it.

        A share that is quoted in pence is stored in pounds, while a future keeps the unit of its contract.
        """
        settings = self.instruments[instrument]
        if legs := settings.contract_legs:
            return settings.currency or self.roots[legs[0].root].currency
        return to_main_unit(settings.currency)[0]

    def get_fetched_instruments(self) -> dict[str, InstrumentSettings]:
        """Return the instruments, and each pair of `fx` as an instrument that no book trades."""
        return self.instruments | {name: pair.to_instrument(name) for name, pair in self.fx.items()}

    def get_fetched_products(self) -> dict[str, Product | None]:
        """Like `get_products`, for all of `get_fetched_instruments`."""
        return self.get_products() | dict.fromkeys(self.fx)

    def get_instruments(self, book: str) -> list[str]:
        return self.books[book].instruments or list(self.instruments)

    def get_products(self) -> dict[str, Product | None]:
        """Return each instrument's `Product`, or None if it is not a future or a spread."""
        return {
            name: self._build_product(instrument) if instrument.contract_legs else None
            for name, instrument in self.instruments.items()
        }

    def _build_product(self, instrument: InstrumentSettings) -> Product:
        legs = tuple(
            contracts.ProductLeg(self.roots[leg.root].to_contract_spec(leg.root), leg.ratio, leg.ahead)
            for leg in instrument.contract_legs
        )
        liquid = "".join(code for code in MONTH_CODES if all(code in leg.spec.liquid for leg in legs))
        return Product(
            legs, instrument.months or liquid, instrument.roll_days, instrument.open_interest == "same-day"
        )

    def get_close_fill_indices(self, book: str) -> frozenset[int]:
        """Return the indices of the book's instruments that fill at the close instead of the open.

        These are the futures of a book that also holds crypto, because they open before crypto's day has
        closed.
        """
        instruments = [self.instruments[name] for name in self.get_instruments(book)]
        has_crypto = any(instrument.kind == "crypto" for instrument in instruments)
        return frozenset(
            index for index, instrument in enumerate(instruments) if has_crypto and instrument.contract_legs
        )

    def get_costs(self, book: str) -> Costs:
        """Return the costs of the book's instruments. A rate set on the book overrides theirs."""

        kinds = np.array([self.instruments[name].kind for name in self.get_instruments(book)])
        # Selling a future borrows nothing.
        borrow = np.where(
            np.isin(kinds, ["future", "spread"]), 0, self._get_trading_values(book, "borrow_rate") / 100
        )
        commission_keys = ("fee_per_unit", "fee_min")
        commissions = np.array([self._get_trading_values(book, key) for key in commission_keys])
        is_book_commission = np.array(
            [[getattr(self.books[book], key) is not None] for key in commission_keys]
        )
        return Costs(
            self._get_trading_values(book, "fee_bps") / 1e4,
            self._get_trading_values(book, "slippage_bps") / 1e4,
            borrow,
            1.0 + (kinds == "spread"),
            commissions * is_book_commission,
            commissions * ~is_book_commission,
        )

    def get_order_limits(self, book: str) -> OrderLimits:
        """Return the limits of the book's instruments. A value set on the book overrides theirs."""
        volume_shares = self._get_trading_values(book, "max_volume_share")
        default_min_value = float(self.books[book].currency in FIAT_DECIMALS)
        min_values = np.nan_to_num(self._get_trading_values(book, "min_order_value"), nan=default_min_value)
        return OrderLimits(np.where(volume_shares > 0, volume_shares, np.inf), min_values)

    def _get_trading_values(self, book: str, key: str) -> Floats:
        """Return the book's value of `key`, else each instrument's. An unset value is NaN."""
        values = [getattr(self.instruments[name], key) for name in self.get_instruments(book)]
        override = getattr(self.books[book], key)
        return np.array(values if override is None else [override] * len(values), dtype=float)


class StoredBookSettings(BookSettings):
    """A ledger stores every key. These defaults serve the keys that format 2 lacked, with its behavior."""

    interest_on_short_proceeds: bool = True
    max_volume_share: VolumeShare | None = 0.0
    min_order_value: OrderValue | None = 0.0


class StoredSettings(Settings):
    """Settings read from a ledger. In a replay of selected books, early versions may have no books."""

    _is_stored: ClassVar[bool] = True
    books: dict[Name, StoredBookSettings]  # type: ignore[assignment]
    instruments: dict[Name, InstrumentSettings]
