"""Contract specifications: the settings of a root, and the built-in ones."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from paperdesk.config.base import Multiple, QuoteCurrency, StrictModel
from paperdesk.market.contracts import MONTH_CODES, ContractSpec, DateRule


def _validate_month_codes(codes: str) -> str:
    if not codes or not set(codes) <= set(MONTH_CODES):
        raise ValueError(f"should be some of the month codes {MONTH_CODES}")
    return codes


def _validate_root_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z0-9]{1,6}", name):
        raise ValueError("a root is one to six capital letters or digits")
    return name


MonthCodes = Annotated[str, AfterValidator(_validate_month_codes)]
RootName = Annotated[str, AfterValidator(_validate_root_name)]


class DateRuleSettings(StrictModel):
    month: int = Field(ge=-6, le=1)
    day: int = Field(ge=-31, le=31)
    business_days: int = Field(0, ge=-20, le=20)
    day_earlier: MonthCodes | None = None
    until: str | None = Field(None, pattern=r"^\d{4}-(0[1-9]|1[0-2])$")

    def to_date_rule(self) -> DateRule:
        until = 12 * int(self.until[:4]) + int(self.until[5:]) - 1 if self.until else None
        return DateRule(self.month, self.day, self.business_days, self.day_earlier or "", until)


class RootSettings(StrictModel):
    multiplier: Multiple = Field(gt=0)
    last_trade: list[DateRuleSettings] = Field(default_factory=list)
    first_notice: list[DateRuleSettings] = Field(default_factory=list)
    listed: MonthCodes = MONTH_CODES
    liquid: MonthCodes | None = None
    holidays: Literal["US", "UK"] = "US"
    margin: float = Field(0.1, gt=0, le=1)
    currency: QuoteCurrency = "USD"
    barrels: Multiple | None = Field(None, gt=0)
    micro: RootName | None = None
    yahoo: str | None = Field(None, pattern=r"^[A-Z]+$")

    @model_validator(mode="after")
    def _check_liquid_months(self) -> Self:
        if not set(self.liquid or "") <= set(self.listed):
            raise ValueError("`liquid` has a month that is not `listed`")
        return self

    def to_contract_spec(self, root: str) -> ContractSpec:
        return ContractSpec(
            root,
            self.multiplier,
            self.listed,
            self.liquid or self.listed,
            self.holidays,
            tuple(rule.to_date_rule() for rule in self.last_trade),
            tuple(rule.to_date_rule() for rule in self.first_notice),
            self.margin,
            self.barrels,
            self.micro,
            self.yahoo,
        )


@cache
def read_built_in_roots() -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parent / "roots.toml").read_text(encoding="utf-8"))


def get_built_in_spec(root: str) -> ContractSpec:
    return RootSettings.model_validate(read_built_in_roots()[root]).to_contract_spec(root)
