"""The settings of an instrument."""

from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, model_validator

from paperdesk.config.base import Bps, Multiple, Percent, QuoteCurrency, Source, StrictModel, list_sources
from paperdesk.config.corrections import Correction
from paperdesk.config.roots import MonthCodes
from paperdesk.market.contracts import LAST_DECISION_DAYS

InstrumentKind = Literal["equity", "crypto", "future", "spread"]
PriceBasis = Literal["raw", "split-adjusted", "adjusted"]
DateOrder = Literal["dmy", "mdy", "ymd"]
Column = Literal[
    "date",
    "symbol",
    "contract",
    "open",
    "high",
    "low",
    "close",
    "adj_close",
    "volume",
    "open_interest",
    "forward",
    "forward_contract",
    "carry",
    "carry_contract",
    "dividend",
    "capital_gain",
    "split",
]

VolumeShare = Annotated[float, Field(ge=0, le=1)]
"""The largest fraction of a bar's volume that one book may trade. 0 means no limit."""
OrderValue = Annotated[float, Field(ge=0, le=1e12)]

SOURCE_KEYS = ("source", "prices", "read", "corrections", "calendar", "lag_days")
"""The keys of an instrument or a leg that specify the source of its bars and how to read it.

Changing them, or any key under `read`, does not change what a live desk trades.
"""

KIND_DEFAULTS: frozendict[str, dict[str, float]] = frozendict(
    {
        "equity": {"lot": 1, "fee_bps": 1, "slippage_bps": 2, "borrow_rate": 0.5},
        "crypto": {"lot": 0, "fee_bps": 25, "slippage_bps": 5, "borrow_rate": 10},
        "future": {"lot": 1, "fee_bps": 0.5, "slippage_bps": 1.5, "borrow_rate": 0},
        "spread": {"lot": 1, "fee_bps": 0.5, "slippage_bps": 1.5, "borrow_rate": 0},
    }
)


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError, ValueError:
        raise ValueError('should be an encoding such as "cp1252" or "utf-16"') from None
    return name


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except LookupError, ValueError, OSError:
        raise ValueError('should be a time zone such as "Europe/Berlin" or "UTC"') from None
    return name


class ReadOptions(StrictModel):
    """Overrides for format detection in a file or a frame. The reader's errors name the key to set."""

    encoding: Annotated[str, AfterValidator(_validate_encoding)] = "utf-8"
    sheet: str | None = None
    symbol: str | None = None
    columns: dict[Column, str | int] = Field(default_factory=dict)
    date_order: DateOrder | None = None
    timezone: Annotated[str, AfterValidator(_validate_timezone)] | None = None
    decimal: Literal[".", ","] | None = None


class LegSettings(StrictModel):
    root: str
    source: Source
    read: ReadOptions | None = None
    ratio: int = Field(ge=-100, le=100)
    ahead: int = Field(0, ge=0, le=12)


class InstrumentSettings(StrictModel):
    kind: InstrumentKind
    source: Source | None = None
    lot: Multiple = Field(ge=0)
    fee_bps: Bps
    fee_min: OrderValue = 0.0
    fee_per_unit: OrderValue = 0.0
    slippage_bps: Bps
    borrow_rate: Percent
    max_volume_share: VolumeShare = 0.1
    min_order_value: OrderValue | None = None
    delist_after_days: int = Field(30, ge=0, le=36_500)
    prices: PriceBasis | None = None
    read: ReadOptions | None = None
    corrections: list[Correction] = Field(default_factory=list)
    currency: QuoteCurrency | None = None
    calendar: str | None = Field(None, min_length=1)
    lag_days: int | None = Field(None, ge=0, le=5)
    root: str | None = None
    legs: list[LegSettings] | None = Field(None, min_length=2, max_length=4)
    months: MonthCodes | None = None
    roll_days: int = Field(5, ge=LAST_DECISION_DAYS, le=15)
    open_interest: Literal["same-day", "previous-day"] = "same-day"
    allow_estimated: bool = False

    @model_validator(mode="before")
    @classmethod
    def _apply_kind_defaults(cls, table: Any) -> Any:
        return KIND_DEFAULTS.get(str(table.get("kind")), {}) | table if isinstance(table, dict) else table

    @model_validator(mode="after")
    def _check_keys_for_kind(self) -> Self:
        required_keys = {"future": ("root", "source"), "spread": ("legs",)}.get(self.kind, ("source",))
        for key in ("source", "root", "legs"):
            if (getattr(self, key) is None) == (key in required_keys):
                raise ValueError(
                    f'kind = "{self.kind}" {"needs" if key in required_keys else "takes no"} `{key}`'
                )
        if self.prices and (self.contract_legs or not _is_tabular_source(self.source)):
            raise ValueError("`prices` applies to files of equities and crypto only")
        if any(leg.read and not _is_tabular_source(leg.source) for leg in self.legs or []) or (
            self.read and not _is_tabular_source(self.source)
        ):
            raise ValueError("`read` applies only to a `source` that is a file")
        if self.lag_days and self.kind != "equity":
            raise ValueError('`lag_days` applies to kind = "equity" only')
        for key in ("months", "allow_estimated"):
            if getattr(self, key) and not self.contract_legs:
                raise ValueError(f"`{key}` applies to futures and spreads only")
        if self.contract_legs and (self.lot < 1 or self.lot % 1):
            raise ValueError("futures trade in whole contracts, so `lot` is a whole number from 1")
        if self.legs:
            if any(not leg.ratio for leg in self.legs) or len({leg.ratio > 0 for leg in self.legs}) < 2:
                raise ValueError("a spread has long and short legs, and no ratio of 0")
            if len({(leg.root, leg.ahead) for leg in self.legs}) < len(self.legs):
                raise ValueError("two legs are the same contract; give one `ahead = 1`")
            sources = {leg.root: (leg.source, leg.read) for leg in self.legs}
            if any(sources[leg.root] != (leg.source, leg.read) for leg in self.legs):
                raise ValueError("legs of one root need one source, read one way")
        return self

    @model_validator(mode="after")
    def _check_corrections(self) -> Self:
        corrected_bars = set()
        for correction in self.corrections:
            location = f"the correction of {correction.date}"
            if (correction.date, correction.contract) in corrected_bars:
                raise ValueError(f"{location} is listed twice; merge the entries")
            corrected_bars.add((correction.date, correction.contract))
            if self.contract_legs:
                if correction.split or correction.dividend:
                    raise ValueError(f"{location}: futures have no `split` or `dividend`")
            elif correction.contract:
                raise ValueError(f"{location}: `contract` applies to futures and spreads only")
            elif min(correction.open or 0, correction.close or 0) < 0:
                raise ValueError(f"{location}: only futures have negative prices")
        return self

    @property
    def contract_legs(self) -> list[LegSettings]:
        """One leg for a future, several for a spread, and none for other kinds."""
        if self.root and self.source:
            return [LegSettings(root=self.root, source=self.source, read=self.read, ratio=1)]
        return self.legs or []


def _is_tabular_source(setting: str | list[str] | None) -> bool:
    return any(source.startswith(("file:", "frame:", "https:")) for source in list_sources(setting))
