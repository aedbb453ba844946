"""A live desk on synthetic price files, with a clock that the test sets."""

from contextlib import contextmanager
from datetime import UTC, datetime

from paperdesk.config.loading import load_config
from paperdesk.daemon.service import open_service
from paperdesk.engine.verify import verify_ledger
from paperdesk.ledger.alerts import get_active_alerts
from paperdesk.ledger.database import Ledger
from tests.helpers import (
    generate_bars,
    read_alert_rows,
    read_table,
    select_rows,
    write_config,
    write_instrument,
)

PRICES = {
    name: generate_bars(seed, "2023-12-01", "2024-02-29", weekends=True).round(2)
    for seed, name in enumerate("ABC")
}
USER_STRATEGY_TEMPLATE = """\
import os, time
from paperdesk import Strategy

class Own(Strategy):
    def decide(self, view):
        day = view.prices.index[-1].day
        view.state["asked"] = view.notes["asked"] = view.state.get("asked", 0) + 1
        {}
        return {{"A": 0.5}}
"""


class LiveDesk:
    """Trades the coins A and B from 1 January 2024. A day's decision is due at 00:30 UTC on the next day."""

    def __init__(self, directory):
        self.directory, self.state = directory, directory / "paperdesk-state"
        self.config = {"start": "2024-01-01", "instruments": {}, "books": {}}
        self.instruments, self.books = self.config["instruments"], self.config["books"]
        self.add_instrument("A")
        self.add_instrument("B")
        self.add_book("b")

    def add_instrument(self, name, prices=None):
        prices = PRICES[name] if prices is None else prices
        self.instruments[name] = write_instrument(self.directory, name, prices, "crypto")

    def add_book(self, name, strategy="equal-weight", **settings):
        self.books[name] = {"strategy": strategy, "risk": {"enabled": False}, **settings}

    def add_user_strategy(self, line="pass"):
        """Add the book `own`, whose strategy executes `line` in each decision."""
        (self.directory / "own.py").write_text(USER_STRATEGY_TEMPLATE.format(line))
        self.add_book("own", "own.py:Own")

    def save_config(self):
        return write_config(self.directory, self.config)

    def set_clock(self, day, hour=12, minute=0):
        self.now = datetime(2024, 1, day, hour, minute, tzinfo=UTC)
        return self.now

    @contextmanager
    def start_daemon(self):
        """Start a service and yield a function that runs its cycle on a day of January (default: 00:30)."""

        def run_cycle_at(day, *time):
            self.save_config()
            self.set_clock(day, *time or (0, 30))
            service.run_cycle()

        with open_service(load_config(self.save_config()), self.state, lambda: self.now, "local") as service:
            yield run_cycle_at

    def run_once(self, day, *time):
        """Run the equivalent of `run --once` on a day of January."""
        self.set_clock(day, *time or (0, 30))
        with self.start_daemon() as run_cycle_at:
            run_cycle_at(day, *time)

    def __getitem__(self, name):
        return read_table(self.state, name)

    def get_days(self, name, query="date == date"):
        """Return the days of January on which the table `name` has rows that match `query`."""
        return sorted(set(self[name].query(query).date.dt.day))

    def get_rows(self, name, query, *columns):
        return select_rows(self[name].query(query), *columns)

    def get_alerts(self, *kinds):
        rows = read_alert_rows(self.state, "date", "kind")
        return [(int(date[-2:]), kind) for date, kind in rows if not kinds or kind.startswith(kinds)]

    def get_active_alert_kinds(self):
        with Ledger.open_readonly(self.state) as ledger:
            return [alert.kind for alert in get_active_alerts(ledger) if alert.kind != "missed-day"]

    def is_verified(self):
        """Return whether `verify` recomputes every day."""
        return verify_ledger(self.state).endswith(
            f"\nrecomputed 2024-01-01 to 2024-01-{self.get_days('days')[-1]:02}"
        )
