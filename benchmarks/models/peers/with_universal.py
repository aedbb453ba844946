"""OLMAR and PAMR in universal-portfolios, at its defaults. The argument is a .npy file of price relatives."""

import json
import sys
import time
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pandas as pd

# cvxopt has no wheel for Python 3.15. `universal` imports it, but OLMAR and PAMR never call it.
sys.modules["cvxopt"] = SimpleNamespace(matrix=None, solvers=SimpleNamespace(options={}))
algos = import_module("universal.algos")

relatives = pd.DataFrame(np.load(sys.argv[1]))
results = {}
for strategy, table in ((algos.OLMAR(), relatives.cumprod()), (algos.PAMR(), relatives)):
    start_time = time.perf_counter()
    weights = strategy.weights(table, log_progress=False)
    seconds = time.perf_counter() - start_time
    results[type(strategy).__name__] = {"seconds": seconds, "weights": weights.to_numpy(float).tolist()}
print(json.dumps(results))
