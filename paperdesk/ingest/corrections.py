"""Applying the user's corrections to a feed, and suggesting those that resolve an ambiguous bar."""

import math
from collections.abc import Iterable, Sequence
from datetime import date

import numpy as np

from paperdesk.adapters.base import Ambiguity
from paperdesk.config.corrections import Correction
from paperdesk.ingest.suspects import Outcome, SuspectRun, compute_ratio
from paperdesk.ledger.commands import Command, CommandKind
from paperdesk.market.bars import PRICES, Bars, CorporateAction, Mask
from paperdesk.market.calendar import format_day, to_day

_COMMON_SPLIT_RATIOS = (1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50)


def merge_corrections(configured: Sequence[Correction], commands: Iterable[Command]) -> list[Correction]:
    """Return one correction per bar: the configured one, or else that of the latest command."""
    commanded = [
        Correction(
            date=date.fromisoformat(str(command.bar)),
            contract=command.contract,
            accept=True if command.kind == CommandKind.ACCEPT else None,
            reject=True if command.kind == CommandKind.REJECT else None,
            open=command.open,
            close=command.close,
        )
        for command in commands
    ]
    return list({(entry.date, entry.contract): entry for entry in [*commanded, *configured]}.values())


def convert_units(
    bars: Bars, actions: list[CorporateAction], corrections: Sequence[Correction]
) -> tuple[Bars, list[CorporateAction]]:
    """Return `bars` and `actions` with the factor of each `unit` applied from its date on."""
    for correction in corrections:
        if correction.unit is None:
            continue
        first_day = to_day(correction.date)
        factors = np.where((bars.days >= first_day) & _match_contract(bars, correction), correction.unit, 1)
        bars = bars.assign_columns({name: bars[name] * factors for name in PRICES})
        actions = [
            action._replace(value=action.value * correction.unit)
            if action.kind == "dividend" and action.ex_day >= first_day
            else action
            for action in actions
        ]
    return bars, actions


def apply_corrections(
    bars: Bars, actions: list[CorporateAction], corrections: Sequence[Correction]
) -> tuple[Bars, list[CorporateAction]]:
    """Return `bars` and `actions` without the rejected bars, and with the prices and actions replaced."""
    for correction in corrections:
        is_corrected = _match_bar(bars, correction)
        if correction.reject:
            bars = bars.take_rows(~is_corrected)
        elif correction.close is not None:
            prices = {
                "open": correction.open or np.nan,
                "high": np.nan,
                "low": np.nan,
                "close": correction.close,
            }
            bars = bars.assign_columns(
                {name: np.where(is_corrected, price, bars[name]) for name, price in prices.items()}
            )
        day = to_day(correction.date)
        if correction.split is not None:
            actions = _replace_action(actions, CorporateAction(day, "split", correction.split), 1)
        if correction.dividend is not None:
            actions = _replace_action(actions, CorporateAction(day, "dividend", correction.dividend), 0)
    return bars, actions


def find_accepted_bars(bars: Bars, corrections: Sequence[Correction]) -> Mask:
    """Return a mask of the bars whose prices the user has confirmed or stated.

    A `split` or a `unit` alone confirms nothing, so that an inverted ratio is detected as a jump.
    """
    is_accepted = np.zeros(len(bars), dtype=bool)
    for correction in corrections:
        if correction.accept or correction.close is not None:
            is_accepted |= _match_bar(bars, correction)
    return is_accepted


def build_ambiguity(bars: Bars, run: SuspectRun, is_single_contract: bool) -> Ambiguity:
    """Return the entries that resolve `run`. `is_single_contract` restricts them to the run's contract."""
    jump = run.jump
    close = float(bars["close"][jump.row])
    contract = str(bars["contract"][jump.row])
    answers = {}
    if not jump.is_new_level:
        answers[f"close = {close:.12g}"] = "only the open is wrong"
    elif jump.unit_ratio:
        keys = f"unit = {_format_number(10.0 ** -round(math.log10(jump.unit_ratio)))}"
        if compute_ratio(jump.open_ratio, jump.close_ratio) > 10:
            keys += f", close = {close / jump.unit_ratio:.12g}"
        answers[keys] = "the source changed its unit; prices are converted back"
    if jump.is_new_level and jump.is_ambiguous and jump.has_gap and not contract:
        split = _round_split_ratio(jump.listed_split / (jump.unit_ratio or jump.gap_ratio))
        meaning = "there was no split" if split == 1 else f"each share became {split:.6g}; check this ratio"
        if split != jump.listed_split:
            # The day's own move can be a jump too.
            is_explained = compute_ratio(jump.close_ratio * split / jump.listed_split, 1) < 1.4
            answers[f"split = {_format_number(split)}" + ("" if is_explained else ", accept = true")] = (
                meaning
            )
    answers["accept = true"] = "the move is real"
    if len(run.reasons) == 1 and run.outcome is Outcome.OPEN:
        answers["reject = true"] = "the bar is wrong"
    prefix = f'contract = "{contract}", ' if contract and is_single_contract else ""
    return Ambiguity(
        int(bars.days[jump.row]),
        jump.format_reason(),
        {prefix + keys: meaning for keys, meaning in answers.items()},
    )


def format_entries(ambiguity: Ambiguity) -> dict[str, str]:
    """Return the meaning of each answer, by its entry in TOML."""
    return {
        f"{{ date = {format_day(ambiguity.day)}, {keys} }}": meaning
        for keys, meaning in ambiguity.answers.items()
    }


def format_ambiguity(name: str, ambiguity: Ambiguity) -> str:
    """Return a heading, and one line of TOML for each answer."""
    lines = [
        f"  corrections = [{entry}]  # {meaning}" for entry, meaning in format_entries(ambiguity).items()
    ]
    return "\n".join([f"{name} {format_day(ambiguity.day)}: {ambiguity.reason}", *lines])


def _match_contract(bars: Bars, correction: Correction) -> Mask:
    return bars["contract"] == correction.contract if correction.contract else np.ones(len(bars), dtype=bool)


def _match_bar(bars: Bars, correction: Correction) -> Mask:
    is_match: Mask = (bars.days == to_day(correction.date)) & _match_contract(bars, correction)
    return is_match


def _replace_action(
    actions: list[CorporateAction], replacement: CorporateAction, neutral_value: float
) -> list[CorporateAction]:
    others = [
        action for action in actions if (action.ex_day, action.kind) != (replacement.ex_day, replacement.kind)
    ]
    return others if replacement.value == neutral_value else sorted([*others, replacement])


def _round_split_ratio(ratio: float) -> float:
    """Return the common ratio of a split or a reverse split that is nearest to `ratio`, or 1."""
    factor = compute_ratio(ratio, 1)
    candidates = (1, *_COMMON_SPLIT_RATIOS) if factor < 55 else (round(factor, -int(math.log10(factor))),)
    nearest = min(candidates, key=lambda candidate: compute_ratio(candidate, factor))
    return nearest if ratio > 1 else 1 / nearest


def _format_number(value: float) -> str:
    """Use every digit, since 0.333333 would leave 300 shares just short of 100."""
    return np.format_float_positional(value, trim="-")
