import json
from dataclasses import dataclass

import numpy as np
import pytest

from paperdesk.execution.broker import ApprovedTargets, Broker, BrokerSettings, FeeSchedule
from paperdesk.market.bars import Bars, add_total_return_index
from paperdesk.market.calendar import Span, to_day
from paperdesk.market.costs import Costs
from paperdesk.market.data import MarketData
from paperdesk.market.orders import ORDER_REASONS, Fill, Order, OrderLimits, Position

FIRST_DAY = to_day("2024-01-01")


@dataclass
class BrokerDriver:
    """Steps a broker through its days, with no strategy, risk manager or ledger."""

    broker: Broker

    def run_day(self, instruction=None):
        """Run the next day. A list is taken as target weights."""
        day = self.broker.trading_days[self.broker.row + 1]
        if isinstance(instruction, list):
            is_changed = np.ones(len(instruction), dtype=bool)
            reasons = np.full(len(instruction), ORDER_REASONS.index("rebalance"))
            instruction = ApprovedTargets(
                np.array(instruction, float), is_changed, ~is_changed, reasons, True
            )
        self.broker.open_day(day)
        self.broker.close_day(day, instruction)

    def finish_span(self):
        """Hold through the remaining days, and return the orders, fills and positions."""
        while self.broker.row + 1 < len(self.broker.trading_days):
            self.run_day()
        statement = self.broker.build_statement()
        tables = {Order: statement.orders, Fill: statement.fills, Position: statement.positions}
        return [
            [row_type(date, *row) for date, _, body in packed_rows for row in json.loads(body)]
            for row_type, packed_rows in tables.items()
        ]


def build_bars(close, **columns):
    defaults = {"open": close, "high": np.nan, "low": np.nan, "volume": np.nan, "split": 1, "dividend": 0}
    columns = defaults | columns | {"close": close}
    arrays = {name: np.broadcast_to(values, len(close)).astype(float) for name, values in columns.items()}
    return add_total_return_index(Bars(FIRST_DAY + np.arange(len(close)), arrays))


@pytest.fixture
def create_driver():
    """Return a factory of brokers with 10,000 in cash. Instruments have a bar each day from 2024-01-01."""

    def create_broker_driver(
        columns_by_name, fee=0.0, slippage=0.0, borrow=0.0, cash_rate=0.0, actions=(), **settings
    ):
        bars = {name: build_bars(**columns) for name, columns in columns_by_name.items()}
        no_rates = Bars(np.empty(0, np.int64), {"close": np.empty(0)})
        costs = Costs(*(np.full(len(bars), rate) for rate in (fee, slippage, borrow)))
        defaults = {
            "book": "b",
            "currency": "USD",
            "order_limits": OrderLimits(np.full(len(bars), 0.1), np.ones(len(bars))),
            "volume_units": ["units"] * len(bars),
            "opening_cash": 10_000,
            "fill_rule": "next",
            "reinvests_dividends": False,
            "instruments": list(bars),
            "lot_sizes": np.ones(len(bars)),
            "get_fee_schedule": lambda day: FeeSchedule(costs, cash_rate, False),
            "products": {},
            "close_fill_indices": frozenset(),
            "removal_deadlines": {},
        }
        market = MarketData(bars, {name: np.empty(0, np.int64) for name in bars}, no_rates, dict(actions))
        return BrokerDriver(
            Broker(
                BrokerSettings(**defaults | settings),
                market,
                Span(FIRST_DAY, FIRST_DAY + 99),
                lambda name, day: 0.0,
            )
        )

    return create_broker_driver
