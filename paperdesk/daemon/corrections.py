"""Checking a `correct` command against a live ledger, and describing its effect."""

import math

import numpy as np

from paperdesk.config.base import format_unknown_name
from paperdesk.config.history import merge_settings
from paperdesk.config.instruments import InstrumentSettings
from paperdesk.errors import InputError
from paperdesk.ingest.suspects import SplitRisk, find_suspect_runs
from paperdesk.ledger.bars import read_bars
from paperdesk.ledger.commands import Command, CommandKind
from paperdesk.ledger.configs import read_config_versions
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_withheld_closes
from paperdesk.market.bars import PRICES, Bars
from paperdesk.market.calendar import MIN_DAY, Span, format_day, to_day


def prepare_correction(ledger: Ledger, correction: Command, is_forced: bool) -> tuple[Command, str]:
    """Return `correction` with its contract, and a confirmation that states its prices and its effect.

    Raise `InputError` if the bar is not withheld, or if a typed price would itself be a suspect bar and
    `is_forced` is false.
    """
    instrument = _get_instrument(ledger, correction)
    _validate_price_signs(instrument, correction)
    contract, withheld_close = _find_withheld_bar(ledger, correction)
    day = to_day(str(correction.bar))
    last_decided_day = ledger.get_last_day("sealed") or MIN_DAY
    stored_bars = read_bars(ledger, correction.instrument, Span(MIN_DAY, last_decided_day))
    stored_bars = stored_bars.take_rows(stored_bars["contract"] == contract)
    previous_bar = stored_bars.select_span(Span(MIN_DAY, day - 1)).take_rows(slice(-1, None))
    if correction.close is not None and not is_forced:
        _check_typed_prices(instrument, correction, previous_bar, contract)

    if correction.kind == CommandKind.REJECT:
        change = f"the bar with a close of {withheld_close:,.10g} is dropped"
    else:
        change = _format_prices(correction.open, correction.close or withheld_close, previous_bar)
    if day > last_decided_day:
        effect = "The next cycle applies it; until that day is decided, another `correct` replaces it."
    else:
        effect = "That day was decided without this bar and stays so. "
        effect += _describe_late_effect(correction, stored_bars)
    subject = f"{correction.instrument} {contract}".strip()
    return correction._replace(contract=contract), f"{subject} {correction.bar}: {change}.\n{effect}"


def _get_instrument(ledger: Ledger, correction: Command) -> InstrumentSettings:
    instruments = merge_settings(read_config_versions(ledger)).get_fetched_instruments()
    name = correction.instrument
    if name not in instruments:
        raise InputError(format_unknown_name("instrument", name, instruments))
    for entry in instruments[name].corrections:
        if str(entry.date) == correction.bar and correction.contract in ("", entry.contract):
            raise InputError(f"instruments.{name}.corrections has an entry for {entry.date}; edit that entry")
    return instruments[name]


def _validate_price_signs(instrument: InstrumentSettings, correction: Command) -> None:
    can_be_negative = bool(instrument.contract_legs)
    for price in (correction.open, correction.close):
        if price is not None and not (
            math.isfinite(price) and (price != 0 if can_be_negative else price > 0)
        ):
            sign = "nonzero" if can_be_negative else "positive"
            raise InputError(
                f"{price} is not a price that {correction.instrument} can have; it must be finite and {sign}"
            )


def _find_withheld_bar(ledger: Ledger, correction: Command) -> tuple[str, float]:
    """Return the contract and the close of the withheld bar that `correction` refers to."""
    withheld_closes = read_withheld_closes(ledger, correction.instrument, str(correction.bar))
    contracts = [contract for contract in withheld_closes if correction.contract in ("", contract)]
    if not contracts:
        subject = f"{correction.instrument} {correction.contract}".strip()
        raise InputError(
            f"{subject} has no withheld bar on {correction.bar}, and a stored bar cannot change; "
            "`paperdesk export suspects` lists the suspect bars"
        )
    if len(contracts) > 1:
        raise InputError(f"name one of {', '.join(contracts)} with --contract")
    return contracts[0], withheld_closes[contracts[0]]


def _check_typed_prices(
    instrument: InstrumentSettings, correction: Command, previous_bar: Bars, contract: str
) -> None:
    prices = dict.fromkeys(PRICES, np.nan) | {"open": correction.open or np.nan, "close": correction.close}
    columns = {name: np.array([value]) for name, value in (prices | {"contract": contract}).items()}
    bars = previous_bar.concat_rows(Bars(np.array([to_day(str(correction.bar))]), columns))
    # The previous bar is valid whatever its own open is.
    is_accepted = np.arange(len(bars)) < len(previous_bar)
    split_risk = SplitRisk.UNREPORTED if instrument.kind == "equity" else SplitRisk.NONE
    for run in find_suspect_runs(bars, split_risk=split_risk, is_accepted=is_accepted):
        raise InputError(
            f"{_format_prices(correction.open, float(bars['close'][-1]), previous_bar)} is suspect too: "
            f"{run.jump.format_reason()}. If it is right, add --force"
        )


def _format_prices(open_price: float | None, close: float, previous_bar: Bars) -> str:
    text = f"close {close:,.10g}"
    if open_price is not None:
        text = f"open {open_price:,.10g}, {text}"
    if not previous_bar:
        return text
    previous_close = float(previous_bar["close"][0])
    change = (close - previous_close) / abs(previous_close)
    return f"{text} ({change:+,.1%} from {previous_close:,.10g} on {format_day(previous_bar.days[0])})"


def _describe_late_effect(correction: Command, stored_bars: Bars) -> str:
    if stored_bars and stored_bars.days[-1] > to_day(str(correction.bar)):
        return "A later bar is already stored, so the correction changes nothing."
    if correction.kind == CommandKind.REJECT:
        return "Later bars are still compared with the last stored close, and may stay withheld."
    return (
        "Later bars are compared with this close, and the first valid one on an undecided day is booked. "
        "If the source has none, the last valid close is booked on the next session."
    )
