"""Compare the default book with equal weight and with ablations of itself, on real prices.

    python -m benchmarks.default_book DIRECTORY

DIRECTORY has daily/{SPY,GLD,SLV,USO,DBC,BTC-USD}.csv and futures/{CL,HO,RB,MGC,ZW}.csv, through June 2025.
"""

import logging
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

import paperdesk
from paperdesk.analytics.equity import EquityCurve
from paperdesk.analytics.performance import compute_performance
from paperdesk.analytics.returns import compute_periods_per_year, compute_returns
from paperdesk.analytics.statistics import compute_sharpe_difference_interval
from paperdesk.config.loading import read_preset
from paperdesk.portfolio.strategies.art_drl import ArtDrl
from paperdesk.portfolio.strategies.baselines import InverseVolatility

SEEDS = (0, 1, 2)
START, END = "2018-01-02", "2025-06-30"
PERIODS = {"2018 to June 2025": START, "2022 to June 2025": "2021-12-31"}
COSTS = {"fee_bps": 10, "slippage_bps": 0}


def build_instrument_sets(directory: Path) -> dict[str, dict[str, Any]]:
    kinds = dict.fromkeys(["SPY", "GLD", "SLV", "USO", "DBC"], "equity") | {"BTC-USD": "crypto"}
    future = {"kind": "future", "open_interest": "previous-day"}
    return {
        "funds": {
            name: {"kind": kind, "source": f"file:{directory}/daily/{name}.csv"}
            for name, kind in kinds.items()
        },
        "futures": {
            root: future | {"root": root, "source": f"file:{directory}/futures/{root}.csv"}
            for root in ("CL", "HO", "RB", "MGC", "ZW")
        },
    }


def build_books() -> dict[str, dict[str, Any]]:
    default = {name: book | COSTS for name, book in tomllib.loads(read_preset("default"))["books"].items()}
    book, sizing = default["art-drl"], ArtDrl().model_dump(include=set(InverseVolatility.model_fields))
    return default | {
        "no-signals": book | {"params": {"features": ["indicators", "volatility"]}},
        "no-agents": book | {"strategy": "inverse-volatility", "params": sizing},
        "no-regime-cut": book | {"risk": book["risk"] | {"regime_scale": 1}},
        "no-trend": book | {"params": {"trend": 0}},
    }


def compute_result_rows(equity: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for period, first_date in PERIODS.items():
        curves = dict(iter(equity[equity.date >= first_date].groupby("book")))
        returns = {name: compute_returns(curve.equity.to_numpy()) for name, curve in curves.items()}
        for name, curve in curves.items():
            days = curve.date.to_numpy("datetime64[D]").astype(int)
            performance = compute_performance(
                EquityCurve(days, curve.equity.to_numpy(), curve.equity.iloc[0]),
                curve.eval("fees + slippage + borrow").to_numpy(),
            )
            periods_per_year = compute_periods_per_year(days)
            sharpe_difference = compute_sharpe_difference_interval(
                returns[name], returns["equal-weight"], periods_per_year
            )
            assert (
                sharpe_difference
                and performance.yearly_return is not None
                and performance.yearly_costs is not None
            )
            yield {
                "period": period,
                "book": name,
                "return %": 100 * performance.yearly_return,
                "sharpe": performance.sharpe,
                "drawdown %": 100 * performance.max_drawdown,
                "costs %": 100 * performance.yearly_costs,
                "lead low": sharpe_difference.low,
                "lead high": sharpe_difference.high,
            }


def main(directory: Path) -> None:
    logging.getLogger("paperdesk").setLevel(logging.ERROR)
    for title, instruments in build_instrument_sets(directory).items():
        rows = []
        for seed in SEEDS:
            config = {"seed": seed, "instruments": instruments, "books": build_books()}
            rows += compute_result_rows(paperdesk.replay(config, start=START, end=END).equity)
        results_by_book = pd.DataFrame(rows).groupby(["period", "book"])
        table = results_by_book.median().assign(
            **{"worst seed": results_by_book.sharpe.min(), "best seed": results_by_book.sharpe.max()}
        )
        print(f"{title}, the median of {len(SEEDS)} seeds\n{table.round(2).to_string()}\n", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
