"""The settings of a currency pair in `[fx]`."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from paperdesk.config.base import Currency, Source, StrictModel
from paperdesk.config.corrections import Correction
from paperdesk.config.instruments import InstrumentSettings, ReadOptions
from paperdesk.market.currencies import FIAT_DECIMALS, SUBUNIT_CURRENCIES, split_pair


def _validate_pair_name(name: str) -> str:
    currencies = split_pair(name)
    if not all(re.fullmatch(r"[A-Z0-9]{3,10}", code) for code in currencies) or len({*currencies}) < 2:
        raise ValueError('a pair is two different currency codes in upper case, such as EURUSD or "BTC/DAI"')
    for code in currencies:
        if code in SUBUNIT_CURRENCIES:
            raise ValueError(f"{code} is a hundredth of {SUBUNIT_CURRENCIES[code]}; name that in the pair")
    return name


PairName = Annotated[str, AfterValidator(_validate_pair_name)]


class PairSettings(StrictModel):
    """Each key has the meaning that it has for an instrument. A bare value stands for `source`."""

    source: Source
    read: ReadOptions | None = None
    corrections: list[Correction] = Field(default_factory=list)
    currency: Currency | None = None
    calendar: str | None = Field(None, min_length=1)
    lag_days: int | None = Field(None, ge=0, le=5)

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_source(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"source": value}

    @model_validator(mode="after")
    def _check_instrument_keys(self) -> Self:
        InstrumentSettings.model_validate({"kind": "equity", **dict(self)})
        if any(correction.split or correction.dividend for correction in self.corrections):
            raise ValueError("the `corrections` of an exchange rate have no `split` or `dividend`")
        return self

    def to_instrument(self, pair: str) -> InstrumentSettings:
        """Return the settings of an instrument whose price is the rate. It has no split or delisting."""
        # Coins and stablecoins also trade on weekends.
        is_fiat = all(code in FIAT_DECIMALS and len(code) == 3 for code in split_pair(pair))
        table = {"kind": "equity" if is_fiat else "crypto", "delist_after_days": 0, **dict(self)}
        return InstrumentSettings.model_validate(table).model_copy(update={"prices": "adjusted"})
