"""Comparing the orders that a live desk lists each evening with the fills of the next day."""

from collections import Counter, defaultdict
from datetime import UTC, datetime, time, timedelta
from itertools import pairwise

import pandas as pd

from paperdesk.config.loading import load_config
from paperdesk.daemon.service import open_service
from paperdesk.ledger.database import Ledger
from paperdesk.monitor.orders import list_due_orders
from tests.helpers import read_table


def write_strategy(directory, *lines):
    """Write a strategy whose `decide` has the body `lines`, and return a book's settings for it."""
    path = directory / "own.py"
    header = "from paperdesk import Strategy, Target\nclass Own(Strategy):\n    def decide(self, view):\n"
    path.write_text(header + "".join(f"        {line}\n" for line in lines))
    return {"strategy": f"{path}:Own", "params": {}}


def read_due_orders(state):
    with Ledger.open_readonly(state) as ledger:
        return list_due_orders(ledger)


def collect_evening_orders(config, state, last_date):
    """Run one cycle for each calendar day, and return the open orders after each by date."""
    orders_by_date, now = {}, None
    with open_service(load_config(config), state, lambda: now, "local") as service:
        for timestamp in pd.date_range(config["start"], last_date):
            now = datetime.combine(timestamp.date() + timedelta(days=1), time(9), UTC)
            service.run_cycle()
            orders_by_date[str(timestamp.date())] = read_due_orders(state)
    return orders_by_date


def count_order_matches(orders_by_date, state):
    """Count the orders that are due on the next day, and that day's fills, by how they match."""
    fills, cuts, actions = (
        read_table(state, name).astype({"date": str}) for name in ("fills", "cuts", "actions")
    )
    cash_cuts = set(cuts[cuts.reason == "cash"][["date", "book"]].itertuples(index=False))
    splits = set(actions[actions.kind == "split"][["date", "instrument"]].itertuples(index=False))
    counts = Counter()
    for date, next_date in pairwise(orders_by_date):
        # A time spread's roll trades one contract twice.
        filled_quantities = defaultdict(list)
        for fill in fills[fills.date == next_date].itertuples():
            filled_quantities[fill.book, fill.instrument, fill.contract, fill.reason].append(fill.quantity)
        for order in orders_by_date[date]:
            if order.due != next_date:
                counts["due later" if order.due > next_date else "overdue"] += 1
                continue
            quantity = order.quantity if order.side == "buy" else -order.quantity
            candidates = filled_quantities[order.book, order.instrument, order.contract, order.reason]
            filled = candidates.pop(0) if candidates else 0
            if filled == quantity:
                counts["equal roll" if order.reason == "roll" else "equal"] += 1
            elif (next_date, order.instrument) in splits:
                counts["rescaled by split"] += 1
            elif (next_date, order.book) in cash_cuts and 0 <= filled < quantity and not order.contract:
                counts["cut by cash"] += 1
            else:
                counts[f"different: {order}, filled {filled}"] += 1
        counts.update(
            f"unlisted: {next_date} {key}"
            for key, unlisted in filled_quantities.items()
            if unlisted and key[3] != "split"
        )
    return counts
