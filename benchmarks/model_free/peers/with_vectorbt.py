"""Equal weight in vectorbt, rebalanced at each close at 10 bp. Timing excludes JIT compilation."""

import json
import sys
import time

import pandas as pd
import vectorbt

closes = pd.read_csv(sys.argv[1], index_col=0, parse_dates=True)
for _ in range(2):
    start_time = time.perf_counter()
    equity = vectorbt.Portfolio.from_orders(
        closes,
        1 / closes.shape[1],
        size_type="targetpercent",
        fees=0.001,
        init_cash=1_000_000,
        cash_sharing=True,
        call_seq="auto",
    ).value()
    seconds = time.perf_counter() - start_time
print(json.dumps({"seconds": seconds, "equity": equity.tolist()}))
