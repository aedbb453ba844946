"""Equal weight in backtrader, rebalanced at each close at 10 bp. The argument is a CSV file of closes."""

import json
import sys
import time

import backtrader
import pandas as pd

FEE = 0.001
equity = []


class EqualWeight(backtrader.Strategy):
    def next(self):
        target_value = self.broker.getvalue() / len(self.datas)
        trades = [(target_value - self.getposition(data).size * data.close[0], data) for data in self.datas]
        sold = -sum(min(amount, 0) for amount, _ in trades)
        bought = sum(max(amount, 0) for amount, _ in trades)
        # backtrader rejects a buy that exceeds cash instead of scaling it down.
        buy_scale = min((self.broker.getcash() + sold * (1 - FEE) - 0.01) / (bought * (1 + FEE)), 1)
        for amount, data in sorted(trades, key=lambda trade: trade[0]):
            order = self.buy if amount > 0 else self.sell
            order(data, abs(amount) * (buy_scale if amount > 0 else 1) / data.close[0])
        # The broker fills these orders at today's close but records them tomorrow.
        equity.append(self.broker.getvalue() - FEE * (sold + bought * buy_scale))


closes = pd.read_csv(sys.argv[1], index_col=0, parse_dates=True)
start_time = time.perf_counter()
engine = backtrader.Cerebro(stdstats=False)
for close in closes.values.T:
    bars = pd.DataFrame(dict.fromkeys(("open", "high", "low", "close"), close), closes.index)
    engine.adddata(backtrader.feeds.PandasData(dataname=bars))
engine.broker.setcash(1_000_000)
engine.broker.setcommission(FEE)
engine.broker.set_coc(True)
engine.addstrategy(EqualWeight)
engine.run()
print(json.dumps({"seconds": time.perf_counter() - start_time, "equity": equity}))
