"""A book's account between spans, as JSON with each array keyed by instrument name.

The keys are part of the ledger's format. Each class with state maps them to its attributes, so that renaming
an attribute changes nothing that is stored.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from paperdesk.errors import PaperdeskError
from paperdesk.execution.account import Account
from paperdesk.market.calendar import MIN_DAY, format_day, to_day
from paperdesk.market.orders import ORDER_REASONS

StateFields = Mapping[str, tuple[object, str]]
"""By stored key, the object and the attribute that hold the value."""

_ACCOUNT_ATTRIBUTES = frozendict(
    cash="cash",
    quantity="quantities",
    value="market_values",
    order="order_quantities",
    reason="order_reasons",
    decided="order_days",
    unspent="uninvested_dividends",
    exposure="exposures",
    warned="size_alert_flags",
    illiquid="liquidity_alert_flags",
    bankrupt="is_bankrupt",
    last_day="last_day",
    untransferred="untransferred_quantities",
    cash_flow="unreported_cash_flow",
    overdrawn="is_overdrawn",
)
_CONDITION_ATTRIBUTES = frozendict(
    limit="limits",
    entry_stop="entry_stops",
    stop="stops",
    take_profit="take_profits",
    trail="trails",
    side="sides",
    conditions_day="decision_days",
)
_ENTRY_ATTRIBUTES = frozendict(
    entry_price="prices", entry_day="days", trigger_day="trigger_days", entry_extreme="extreme_flags"
)


def bind_state_fields(owner: object, attributes: Mapping[str, str]) -> dict[str, tuple[object, str]]:
    return {key: (owner, attribute) for key, attribute in attributes.items()}


def _bind_account_fields(account: Account) -> StateFields:
    return (
        bind_state_fields(account, _ACCOUNT_ATTRIBUTES)
        | bind_state_fields(account.conditions, _CONDITION_ATTRIBUTES)
        | bind_state_fields(account.entries, _ENTRY_ATTRIBUTES)
    )


def encode_state(instruments: Sequence[str], account: Account, other_fields: StateFields) -> str:
    """An array's NaN entries are left out."""

    def encode_value(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        entries = zip(instruments, (value + 0.0).tolist(), strict=True)
        return {name: number for name, number in entries if not math.isnan(number)}

    account.entries.process_fills()
    fields = {**_bind_account_fields(account), **other_fields}
    state = {key: encode_value(getattr(*field)) for key, field in fields.items()}
    state["reason"] = {name: ORDER_REASONS[int(code)] for name, code in state["reason"].items()}
    state["decided"] = {
        name: "" if day == MIN_DAY else format_day(int(day)) for name, day in state["decided"].items()
    }
    state["money_scale"] = account.money_scale
    return msgspec.json.encode(state).decode()


def restore_state(
    encoded: str, instruments: Sequence[str], account: Account, other_fields: StateFields
) -> None:
    """Load `encoded` into the fields. A key or an instrument that it lacks keeps the value of a new book."""
    state = msgspec.json.decode(encoded)
    _rescale_money(state, account.money_scale / state.pop("money_scale"))
    state["reason"] = {name: ORDER_REASONS.index(reason) for name, reason in state["reason"].items()}
    state["decided"] = {name: to_day(date) if date else MIN_DAY for name, date in state["decided"].items()}

    fields = {**_bind_account_fields(account), **other_fields}
    if unknown_keys := state.keys() - fields.keys():
        raise PaperdeskError(
            f"a book's stored state has unknown keys {sorted(unknown_keys)}; upgrade paperdesk"
        )
    for key, value in state.items():
        owner, attribute = fields[key]
        if isinstance(value, dict):
            array = getattr(owner, attribute)
            array[:] = list(map(value.get, instruments, array.tolist(), strict=True))
        else:
            setattr(owner, attribute, value)
    account.invested_value = float(account.market_values.sum())
    account.entries.quantities[:] = account.quantities
    account.conditions.update_indices()


def _rescale_money(state: dict[str, Any], factor: float) -> None:
    """Convert amounts that an earlier release counted in another minor unit."""
    if factor == 1:
        return
    for key in state.keys() & {"cash", "peak", "stop_peak"}:
        state[key] *= factor
    for key in ("value", "unspent", "exposure"):
        state[key] = {name: amount * factor for name, amount in state[key].items()}
