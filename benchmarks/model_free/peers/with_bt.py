"""Equal weight in bt, rebalanced at each close at 10 bp. Arguments: a CSV file of closes; lot, 1 or 0."""

import json
import sys
import time

import bt
import pandas as pd

closes = pd.read_csv(sys.argv[1], index_col=0, parse_dates=True)
start_time = time.perf_counter()
algos = [
    bt.algos.RunDaily(run_on_last_date=True),
    bt.algos.SelectAll(),
    bt.algos.WeighEqually(),
    bt.algos.Rebalance(),
]
backtest = bt.Backtest(
    bt.Strategy("equal", algos),
    closes,
    initial_capital=1_000_000,
    commissions=lambda quantity, price: abs(quantity) * price * 0.001,
    integer_positions=sys.argv[2] == "1",
)
backtest.run()
seconds = time.perf_counter() - start_time
print(json.dumps({"seconds": seconds, "equity": backtest.strategy.values.iloc[1:].tolist()}))
