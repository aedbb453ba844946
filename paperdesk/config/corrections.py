"""An entry of an instrument's `corrections`: the user's answer about one bar."""

from typing import Literal, Self

from pydantic import Field, model_validator

from paperdesk.config.base import Date, StrictModel


class Correction(StrictModel):
    date: Date
    contract: str = ""
    """The futures contract to correct. Empty means every contract."""
    accept: Literal[True] | None = None
    reject: Literal[True] | None = None
    split: float | None = Field(None, ge=1e-12, le=1e12)
    """New shares per old share. It replaces the source's split of that date; 1 means none."""
    dividend: float | None = Field(None, ge=0, le=1e12)
    """Cash per share. It replaces the source's dividend of that date; 0 means none."""
    unit: float | None = Field(None, ge=1e-12, le=1e12)
    """The factor by which the source's prices and dividends are multiplied from that date on."""
    close: float | None = None
    open: float | None = None

    @model_validator(mode="after")
    def _check_key_combination(self) -> Self:
        has_value = any(value is not None for value in (self.split, self.dividend, self.unit, self.close))
        if bool(self.reject) == bool(self.accept or has_value):
            raise ValueError(
                "needs either `reject = true`, or any of `accept`, `split`, `dividend`, `unit` and `close`"
            )
        if self.open is not None and self.close is None:
            raise ValueError("`open` needs `close`")
        if 0 in (self.open, self.close):
            raise ValueError("0 is not a price; `reject = true` drops the bar")
        return self
