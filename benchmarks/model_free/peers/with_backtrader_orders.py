"""Conditional orders in backtrader. The arguments are a CSV file of bars and a JSON file of scenarios.

A scenario maps a date to an order's `quantity` and levels, or to null, which closes the position.
"""

import json
import sys
from pathlib import Path

import backtrader
import pandas as pd
from backtrader import Order


class ScriptedOrders(backtrader.Strategy):
    params = (("orders", None),)

    def start(self):
        self.fills, self.open_orders, self.terms = [], [], {}

    def notify_order(self, order):
        if order.status == Order.Completed:
            date = backtrader.num2date(order.executed.dt).date().isoformat()
            self.fills.append((date, order.executed.size, order.executed.price))

    def next(self):
        date = self.data.datetime.date().isoformat()
        if date in self.params.orders:
            self.cancel_orders()
            self.terms, self.best_price = self.params.orders[date] or {}, None
            if self.terms:
                self.submit_entry()
            else:
                self.close()
        elif self.position and "trail" in self.terms:
            self.update_trailing_stop()

    def cancel_orders(self):
        while self.open_orders:
            self.cancel(self.open_orders.pop())

    def submit_order(self, quantity, **options):
        self.open_orders.append((self.buy if quantity > 0 else self.sell)(size=abs(quantity), **options))
        return self.open_orders[-1]

    def submit_entry(self):
        terms = self.terms
        limit, entry_stop = terms.get("limit"), terms.get("entry_stop")
        if entry_stop:
            options = {"exectype": Order.StopLimit if limit else Order.Stop, "price": entry_stop}
            options["plimit"] = limit
        else:
            options = {"exectype": Order.Limit if limit else Order.Market, "price": limit}
        exit_types = {"stop": Order.Stop, "take_profit": Order.Limit}
        exits = [name for name in exit_types if name in terms]
        parent = self.submit_order(terms["quantity"], transmit=not exits, **options)
        for name in exits:
            options = {"exectype": exit_types[name], "price": terms[name], "transmit": name == exits[-1]}
            self.submit_order(-terms["quantity"], parent=parent, **options)

    def update_trailing_stop(self):
        """Use `StopTrail`, which follows closes, or with `follows_extremes` replace a `Stop` on each bar."""
        quantity, trail = self.position.size, self.terms["trail"]
        select_best = max if quantity > 0 else min
        if self.terms.get("follows_extremes"):
            prices = self.best_price or self.position.price, self.data.high[0], self.data.low[0]
            self.best_price = select_best(prices)
            self.cancel_orders()
            level = self.best_price * (1 - trail if quantity > 0 else 1 + trail)
            self.submit_order(-quantity, exectype=Order.Stop, price=level)
        elif self.best_price is None:
            self.best_price = select_best(self.position.price, self.data.close[0])
            self.submit_order(-quantity, exectype=Order.StopTrail, price=self.best_price, trailpercent=trail)


bars = pd.read_csv(sys.argv[1], index_col=0, parse_dates=True, float_precision="round_trip")
fills = {}
for scenario, orders in json.loads(Path(sys.argv[2]).read_text()).items():
    engine = backtrader.Cerebro(stdstats=False)
    engine.adddata(backtrader.feeds.PandasData(dataname=bars))
    engine.broker.setcash(10_000_000)
    engine.addstrategy(ScriptedOrders, orders=orders)
    fills[scenario] = engine.run()[0].fills
print(json.dumps(fills))
