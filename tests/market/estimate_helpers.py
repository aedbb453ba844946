"""Measuring the drift of estimated futures against a real chain, for a test and a benchmark."""

import numpy as np
import pandas as pd

from paperdesk import replay
from paperdesk.adapters.base import ContractStrip
from paperdesk.adapters.estimates import FINANCED_ROOTS, estimate_contracts
from paperdesk.config.roots import get_built_in_spec
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import Span, format_days, to_days
from paperdesk.market.rolls import create_empty_chain

PERIODS = ((2010, 2016), (2017, 2023))
YAHOO_SYMBOLS = {"CL": "CL=F", "GC": "GC=F", "B": "BZ=F", "RB": "RB=F", "HO": "HO=F", "ZW": "ZW=F"}


def read_daily_bars(data, symbol):
    frame = pd.read_csv(data / f"daily/{symbol}.csv", index_col="date", parse_dates=True)["2009-06":"2024-01"]
    frame = frame.dropna(subset="close")
    return Bars(to_days(frame.index.to_numpy()), {name: frame[name].to_numpy(float) for name in frame})


def build_estimated_chain(data, root):
    """Return the contracts that the Yahoo source estimates once all of them have expired."""
    front = read_daily_bars(data, YAHOO_SYMBOLS[root])
    front = front.take_rows(front["close"] > 0)
    spec = get_built_in_spec(root)
    strip = ContractStrip(spec, spec.liquid, 0)
    months = list(strip.iter_months(Span(*front.days[[0, -1]].tolist())))
    rates = read_daily_bars(data, "^IRX") if root in FINANCED_ROOTS else None
    chain = estimate_contracts(front, months, strip, create_empty_chain(), rates)
    return pd.DataFrame(
        {"date": format_days(chain.days), "contract": chain["contract"], "close": chain["close"]}
    )


def compute_log_returns(root, source):
    """Return the daily log returns of a fully invested long position without costs."""
    book = {"strategy": "equal-weight", "cash": 1e10, "fill": "close", "fee_bps": 0, "slippage_bps": 0}
    config = {
        "instruments": {root: {"kind": "future", "root": root, "source": source}},
        "books": {"long": book | {"max_volume_share": 0, "risk": {"enabled": False}}},
    }
    equity = replay(config, start="2009-12-31", end="2023-12-29").equity.set_index("date").equity
    return np.log(equity).diff()


def measure_estimate_drift(data, root):
    """Return the daily correlation with the real chain, and the yearly excess log return in each period."""
    real = compute_log_returns(root, f"file:{data}/futures/{root}.csv")
    estimated = compute_log_returns(root, build_estimated_chain(data, root))
    excess = estimated.sub(real, fill_value=0)
    return real.corr(estimated), [
        excess[str(first_year) : str(last_year)].sum() / (last_year - first_year + 1)
        for first_year, last_year in PERIODS
    ]
