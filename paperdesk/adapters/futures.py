"""Futures feeds: merging the legs of a spread, parsing contract names and reading a file's own rolls."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paperdesk.adapters.base import ContractStrip, Feed
from paperdesk.config.roots import read_built_in_roots
from paperdesk.errors import InputError
from paperdesk.market.bars import Bars, Floats, merge_by_day
from paperdesk.market.calendar import Day, Days
from paperdesk.market.contracts import (
    MONTH_CODES,
    ContractSpec,
    Product,
    parse_contract_month,
    step_month,
    to_month,
)
from paperdesk.market.rolls import get_shared_days, to_contract_chain

# Only this many of the latest days can have a contract's bar still pending.
_MAX_PENDING_DAYS = 3


def join_legs(product: Product, feeds: list[Feed]) -> Feed:
    """Merge the feeds of the roots of `product` into one, with the hours of the root that closes last."""
    chain = merge_by_day([feed.bars for feed in feeds])
    days = get_shared_days(chain, product)
    has_source_rolls = np.isfinite(chain["held_month"]).any()
    if has_source_rolls and len(product.legs) > 1:
        raise InputError(
            "the legs of a spread roll together, so a leg cannot use a file that names the held contract; "
            "use a file with a row for each contract and day"
        )
    pending_day_count = 0 if has_source_rolls else _MAX_PENDING_DAYS
    complete_days = days[: max(len(days) - pending_day_count, 1)].tolist()
    for day in days[len(complete_days) :].tolist():
        if _get_near_contracts(product, day) & _get_traded_contracts(
            chain, complete_days[-1]
        ) <= _get_traded_contracts(chain, day):
            complete_days.append(day)
    latest_day = int(chain.days.max(initial=0))
    last_closing_feed = max(feeds, key=lambda feed: feed.hours.get_close_time(latest_day))
    return replace(
        last_closing_feed, bars=chain, open_days=days, complete_days=np.array(complete_days, dtype=np.int64)
    )


def _get_traded_contracts(chain: Bars, day: Day) -> set[str]:
    return set(chain["contract"][chain.days == day].tolist())


def _get_near_contracts(product: Product, day: Day) -> set[str]:
    """Return the contracts of the two months that a book can hold or roll into on `day`."""
    month = step_month(to_month(day) - 1, product.cycle)
    while product.get_roll_window(month).last_exit <= day:
        month = step_month(month, product.cycle)
    return {*product.get_contracts(month), *product.get_contracts(step_month(month, product.cycle))}


def get_root_aliases(spec: ContractSpec) -> list[str]:
    """Return the roots whose prices are valid for `spec`: its own, and a micro contract's parent."""
    return [
        spec.root,
        *(root for root, table in read_built_in_roots().items() if table.get("micro") == spec.root),
    ]


def normalize_contract_names(cells: Sequence[str], spec: ContractSpec) -> np.ndarray:
    """Return each cell's contract name, or an empty string where it has none."""
    names = {text: normalize_contract_name(text.strip(), spec) or "" for text in set(cells)}
    return np.array([names[text] for text in cells], dtype=str)


def normalize_contract_name(text: str, spec: ContractSpec) -> str | None:
    """Return `CLK20` for CLK20, CLK2020, CLK20.NYM, K20, 2020-05 or 202005; None if unrecognized."""
    code_pattern = rf"(?:{'|'.join(get_root_aliases(spec))})?([{MONTH_CODES}])(?:19|20)?(\d\d)(?:\.[A-Z]+)?"
    if match := re.fullmatch(code_pattern, text.upper(), re.ASCII):
        return f"{spec.root}{match[1]}{match[2]}"
    if match := re.fullmatch(r"(\d{4})-?(0[1-9]|1[0-2])(?:00(?:\.0)?)?", text, re.ASCII):
        return spec.format_contract(12 * int(match[1]) + int(match[2]) - 1)
    return None


def require_expiry_dates(spec: ContractSpec) -> None:
    """Raise `InputError` unless `spec` has the date rules from which rolls are scheduled."""
    if not spec.last_trade_rules:
        raise InputError(
            f"set roots.{spec.root}.last_trade, which schedules the rolls; only a file that names the held "
            "contract of each day can do without it"
        )


def select_last_daily_prices(table: Bars, seconds: Days) -> Bars:
    """Return each day's last row that has a close. pysystemtrade samples prices several times a day."""
    order = np.lexsort((seconds, table.days))
    order = order[np.isfinite(table["close"][order])]
    return table.take_rows(order[np.diff(table.days[order], append=np.inf) > 0])


def is_held_contract_table(table: Bars, spec: ContractSpec) -> bool:
    """Return whether the `contract` column of `table` names the contract to hold on each day."""
    has_one_row_per_day = len(np.unique(table.days)) == len(table)
    return "contract" in table.columns and (
        "forward_contract" in table.columns or (has_one_row_per_day and not spec.last_trade_rules)
    )


def build_held_chain(table: Bars, strip: ContractStrip) -> Bars:
    """Return the chain of a `table` that has one valid row a day, for the held contract.

    A roll shows on the first row of the new contract, so that day also gets a row for the old one.
    """
    if strip.cycle != strip.spec.liquid:
        raise InputError("the file names the held contract of each day, so remove `months`")
    contracts = table["contract"]
    months = map(parse_contract_month, contracts.tolist(), table.days.tolist(), strict=True)
    chain = to_contract_chain(table.assign_columns({"held_month": np.fromiter(months, float)}), contracts)
    roll_rows = np.flatnonzero(contracts[1:] != contracts[:-1]) + 1

    def select_prices(column: str, rows: Days, expected_contracts: np.ndarray) -> Floats:
        if not {column, f"{column}_contract"} <= table.columns.keys():
            return np.full(len(rows), np.nan)
        prices = table[column][rows]
        is_valid = (table[f"{column}_contract"][rows] == expected_contracts) & (prices != 0)
        return np.where(is_valid, prices, np.nan)

    # Moving the old close with the new contract gives the same profit as a roll at the previous close.
    price_changes = table["close"][roll_rows] - select_prices("forward", roll_rows - 1, contracts[roll_rows])
    exit_closes = np.where(
        np.isnan(price_changes),
        select_prices("carry", roll_rows, contracts[roll_rows - 1]),
        (table["close"][roll_rows - 1] + price_changes).round(10),
    )
    exits = Bars(table.days[roll_rows], {"close": exit_closes, "held_month": chain["held_month"][roll_rows]})
    exit_chain = to_contract_chain(exits, contracts[roll_rows - 1])
    return merge_by_day([exit_chain.take_rows(np.isfinite(exit_closes)), chain])
