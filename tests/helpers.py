"""Synthetic market data, and helpers that run desks on it."""

import csv
import io
import subprocess
import sys
import time
from bisect import bisect_left
from datetime import datetime

import numpy as np
import pandas as pd
import tomli_w

from paperdesk.config.loading import load_config
from paperdesk.config.roots import get_built_in_spec
from paperdesk.daemon.service import open_service
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.export import read_frame, write_csv
from paperdesk.market.bars import Bars, add_total_return_index
from paperdesk.market.calendar import to_day, to_days
from paperdesk.market.contracts import step_month, to_month

PAPERDESK_COMMAND = [sys.executable, "-m", "paperdesk"]
INVARIANT_TABLES = ("equity", "positions", "fills", "targets", "signals", "cuts", "orders", "notes")

SMALL_SIGNALS = {
    "bilstm": {"window": 32, "modes": 3, "lookback": 5, "epochs": 3, "train_bars": 250},
    "forest": {"trees": 5, "train_bars": 250},
}
SMALL_AGENTS = {"steps": 4096, "train_bars": 250}


def generate_bars(seed, start, end, weekends=False, volatility=0.01, drift=0.0):
    """Return bars of a random walk. `drift` is the mean log return, as a number or a function of the row."""
    random = np.random.default_rng(seed)
    dates = pd.date_range(start, end, freq="D" if weekends else "B", name="date")
    row_count = len(dates)
    mean = drift(np.arange(row_count)) if callable(drift) else drift
    gaps = random.normal(0, volatility * 0.4, row_count)
    intraday_returns = random.normal(mean, volatility * 0.9, row_count)
    close = 100 * np.exp(np.cumsum(gaps + intraday_returns))
    open_prices = close / np.exp(intraday_returns)
    range_factor = 1 + np.abs(random.normal(0, volatility / 2, row_count))
    return pd.DataFrame(
        {
            "open": open_prices,
            "high": np.maximum(open_prices, close) * range_factor,
            "low": np.minimum(open_prices, close) / range_factor,
            "close": close,
            "volume": random.integers(1_000, 9_000, row_count) * 100_000,
        },
        dates,
    )


def to_bars(prices):
    columns = {name: prices[name].to_numpy(float) for name in prices}
    no_actions = {"dividend": np.zeros(len(prices)), "split": np.ones(len(prices))}
    return add_total_return_index(Bars(to_days(prices.index.to_numpy()), no_actions | columns))


def write_instrument(directory, name, bars, kind="equity", **settings):
    """Write a price file from a frame or from CSV text, and return the instrument's settings."""
    path = directory / f"{name}.csv"
    path.write_text(bars if isinstance(bars, str) else bars.to_csv())
    return {"kind": kind, "source": f"file:{path}", **settings}


def generate_contract_chain(root, start, end, price, months=4):
    """Return bars of the nearest `months` listed contracts, each through its last trade date.

    `price(row, contract_index)` returns a contract's close, or a dict of its columns. `row` counts weekdays,
    and `contract_index` counts contracts in order of expiry.
    """
    spec = get_built_in_spec(root)
    listed = [
        step_month(to_month(to_day(start)) - 1, spec.listed, contract_index + 1)
        for contract_index in range(90)
    ]
    last_trades, records = [spec.get_last_trade_day(month) for month in listed], []
    for row, date in enumerate(pd.bdate_range(start, end)):
        first = bisect_left(last_trades, to_day(date))
        for contract_index in range(first, first + months):
            values = price(row, contract_index)
            values = values if isinstance(values, dict) else {"close": values}
            records.append({"date": date, "contract": spec.format_contract(listed[contract_index]), **values})
    return pd.DataFrame(records).set_index("date")


def write_future(directory, root, bars, **settings):
    return write_instrument(directory, root, bars, "future", root=root, **settings)


def build_spread(*legs):
    """Return a spread's settings. Each leg is a future's settings, a ratio and optionally `ahead`."""
    tables = [
        {"root": future["root"], "source": future["source"], "ratio": ratio, "ahead": sum(ahead)}
        for future, ratio, *ahead in legs
    ]
    return {"kind": "spread", "legs": tables}


def write_futures_market(directory, seed=0):
    """Write WTI with open interest, gasoline with opens, their crack, and a time spread that crosses zero."""
    random = np.random.default_rng(seed)
    crude, fuel = 50 * np.exp(random.normal(0, 0.02, (2, 800)).cumsum(axis=1))
    slope, open_interest = np.sin(np.arange(800) / 9), random.integers(1, 99, (800, 90))

    def get_crude_price(row, contract_index):
        return {
            "close": round(crude[row] + contract_index / 5, 2),
            "open_interest": open_interest[row, contract_index],
        }

    def get_fuel_price(row, contract_index):
        close = fuel[row] / 42 + slope[row] * (contract_index - row / 21) / 50
        return {"open": round(close * 1.003, 4), "close": round(close, 4)}

    wti = write_future(
        directory, "CL", generate_contract_chain("CL", "2019-01-01", "2021-03-31", get_crude_price)
    )
    rbob = write_future(
        directory, "RB", generate_contract_chain("RB", "2019-01-01", "2021-03-31", get_fuel_price)
    )
    return {
        "WTI": wti,
        "CRACK": build_spread((rbob, 1), (wti, -1)),
        "TIME": build_spread((rbob, 1), (rbob, -1, 1)),
    }


def write_event_market(directory, seed=0):
    """Write four instruments and return their settings.

    They cover holidays, weekends, dividends, a split, a volatility spike, a late listing without opens, and a
    delisting.
    """
    fund = generate_bars(seed, "2018-01-01", "2021-03-31").drop(
        pd.to_datetime(["2020-12-25", "2021-01-01", "2021-01-18"])
    )
    fund["dividends"] = np.where(np.arange(len(fund)) % 17 == 0, 0.4, 0)
    fund["stock_splits"] = np.where(fund.index == "2021-01-12", 1.5, 0)
    fund.loc["2021-01-12":, ["open", "high", "low", "close"]] /= 1.5
    coin = generate_bars(seed + 1, "2019-06-01", "2021-03-31", weekends=True, volatility=0.02)
    volatility_shock = np.cumprod(np.where(np.arange(12) % 3, 0.88, 1.15))
    coin.loc["2020-12-20":"2020-12-31", ["open", "high", "low", "close"]] *= volatility_shock[:, None]
    return {
        "FUND": write_instrument(directory, "FUND", fund, prices="raw"),
        "COIN": write_instrument(directory, "COIN", coin, "crypto"),
        "LATE": write_instrument(
            directory, "LATE", generate_bars(seed + 2, "2021-01-06", "2021-03-31")[["close"]]
        ),
        "GONE": write_instrument(directory, "GONE", generate_bars(seed + 3, "2018-06-01", "2021-01-20")),
    }


def build_fixed_weight_config(instruments, weights, rebalance_every=9999, start="2024-01-02", **book):
    """Return one book of fixed weights, bought once, with no costs or risk rules unless `book` sets them."""
    book = {
        "strategy": "fixed",
        "params": {"weights": weights},
        "rebalance_every": rebalance_every,
        "cash": 100_000,
        "fee_bps": 0,
        "slippage_bps": 0,
        "risk": {"enabled": False},
    } | book
    return {"start": start, "instruments": instruments, "books": {"b": book}}


def write_config(directory, config):
    path = directory / "paperdesk.toml"
    path.write_text(tomli_w.dumps(config))
    return path


def read_exports(state, tables=INVARIANT_TABLES):
    texts = {table: io.StringIO() for table in tables}
    with Ledger.open_readonly(state) as ledger:
        for table, text in texts.items():
            write_csv(ledger, table, text)
    return {table: text.getvalue() for table, text in texts.items()}


def drop_added_columns(csv_text, reference_text):
    """Drop the trailing columns that `reference_text`, an older release's export, does not have."""
    column_count = len(next(csv.reader(io.StringIO(reference_text))))
    output = io.StringIO()
    rows = csv.reader(io.StringIO(csv_text))
    csv.writer(output, lineterminator="\n").writerows(row[:column_count] for row in rows)
    return output.getvalue()


def read_table(state, name):
    with Ledger.open_readonly(state) as ledger:
        return read_frame(ledger, name)


def select_rows(frame, *columns):
    """Return the frame's `columns` as tuples, with dates as text."""
    frame = frame.astype({name: str for name in ("date", "decided", "ex_date") if name in frame})
    return list(frame[list(columns)].itertuples(index=False, name=None))


def read_alert_rows(state, *columns):
    """Return the alerts' `columns`, excluding `missed-day` and `stale` alerts."""
    frame = read_table(state, "alerts")
    return select_rows(frame[~frame.kind.str.match("missed-day|stale")], *columns)


def run_cycle(config, state, until=None, now=None):
    """Run the equivalent of `run --once` in this process, on the local bus."""
    current_time = datetime.fromisoformat(now or "2026-01-01T12:00Z")
    with open_service(load_config(config), state, lambda: current_time, "local") as service:
        return service.run_cycle(to_day(until) if until else None)


def run_command(*arguments, cwd=None, check=True):
    """Run `paperdesk` in a subprocess."""
    process = subprocess.run(
        [*PAPERDESK_COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True
    )
    assert not check or process.returncode == 0, process.stderr
    return process


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.02)
    return result
