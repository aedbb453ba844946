"""The base class of all settings, and the field types that several tables share."""

import re
from collections.abc import Iterable
from datetime import date
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from paperdesk.errors import InputError


def format_unknown_name(noun: str, name: str, known_names: Iterable[str]) -> str:
    """Return an error message for an unknown `name`, which suggests the closest of `known_names`."""
    choices = {choice.lower(): choice for choice in known_names}
    if nearest := get_close_matches(name.lower(), choices, n=1):
        return f"unknown {noun} {name!r}; did you mean {choices[nearest[0]]!r}?"
    if 0 < len(choices) <= 20:
        return f"unknown {noun} {name!r}; choose from {', '.join(choices.values())}"
    return f"unknown {noun} {name!r}"


class StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    _is_stored: ClassVar[bool] = False
    """Whether the table comes from a ledger, which an earlier release with fewer bounds may have written."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict):
            fields = cls.model_fields
            for key in table:
                if key not in fields:
                    raise ValueError(format_unknown_name("key", str(key), fields))
        return table

    @classmethod
    def from_table(cls, table: object, location: str) -> Self:
        """Validate `table`, or raise `InputError` with its first error, prefixed by `location`."""
        try:
            return cls.model_validate(table, context={"is_stored": cls._is_stored})
        except ValidationError as error:
            first_error = error.errors()[0]
            path = ".".join(str(part) for part in first_error["loc"] if part != "[key]")
            reason = first_error["msg"].removeprefix("Value error, ").replace("Input should", "should")
            if first_error["type"] == "model_type":
                reason = "should be a table"
            if first_error["type"] == "too_long":
                max_length = first_error["ctx"]["max_length"]
                reason = f"has {len(first_error['input']):,} entries, and the limit is {max_length:,}"
            raise InputError(": ".join(part for part in (location, path, reason) if part)) from None


def create_upper_bound(maximum: int) -> AfterValidator:
    """Return a validator that refuses a larger value, but clamps a stored one so that its ledger opens."""

    def apply_bound(value: float, info: ValidationInfo) -> float:
        if value <= maximum:
            return value
        if info.context and info.context["is_stored"]:
            return type(value)(maximum)
        raise ValueError(f"should be at most {maximum:,}")

    return AfterValidator(apply_bound)


def _validate_name(name: str) -> str:
    # A spreadsheet would run an exported name that starts with = + - or @ as a formula.
    if not (re.fullmatch(r"[\w^].{0,63}", name) and name.isprintable()):
        raise ValueError("a name starts with a letter, a digit, _ or ^ and has at most 64 characters")
    return name


def _validate_source(source: str) -> str:
    if not re.fullmatch(r"\w+:.+", source):
        raise ValueError('should look like "yahoo:SPY", "coinbase:BTC/USD" or "file:prices.csv"')
    return source


def _validate_sources(value: object) -> str | list[str]:
    sources: list[Any] = value if isinstance(value, list) else [value]
    if not sources or not all(isinstance(source, str) for source in sources):
        raise ValueError('should be a source such as "yahoo:SPY", or a list of a source and its fallbacks')
    if len(set(sources)) < len(sources):
        raise ValueError("a source is listed twice")
    validated_sources = [_validate_source(source) for source in sources]
    return validated_sources if len(validated_sources) > 1 else validated_sources[0]


def list_sources(setting: str | list[str] | None) -> list[str]:
    """Return the sources of a `source` setting: the primary source, then its fallbacks."""
    return [setting] if isinstance(setting, str) else setting or []


def _validate_rate(rate: object) -> float | str:
    if isinstance(rate, str):
        return _validate_source(rate)
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not -100 <= rate <= 100:
        raise ValueError('should be a percentage, or a source such as "yahoo:^IRX"')
    return float(rate)


def _parse_date(value: object) -> object:
    try:
        return date.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("should be a date such as 2018-01-02") from None


Name = Annotated[str, AfterValidator(_validate_name)]
Date = Annotated[date, BeforeValidator(_parse_date), Field(ge=date(1900, 1, 1), lt=date(2200, 1, 1))]
BarCount = Annotated[int, create_upper_bound(10**6)]
Multiple = Annotated[float, create_upper_bound(10**12)]
Bps = Annotated[float, Field(ge=0, le=1000)]
Percent = Annotated[float, Field(ge=0, le=1000)]
Currency = Annotated[str, AfterValidator(str.upper)]
QuoteCurrency = Annotated[Currency, BeforeValidator(lambda code: "GBX" if code == "GBp" else code)]
"""GBp is the usual code of pence, and must not become GBP in upper case."""
Source = Annotated[str | list[str], PlainValidator(_validate_sources)]
Rate = Annotated[float | str, PlainValidator(_validate_rate)]
