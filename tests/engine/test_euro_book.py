"""A euro book of real shares in three currencies, against independent calculations."""

import csv
from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pandas as pd
import pytest

from paperdesk.engine import api
from paperdesk.engine.verify import verify_ledger

FILES = {"SPY": "funds/SPY.csv", "SAP": "abroad/SAP.DE.csv", "SHEL": "abroad/SHEL.L.csv"}
CURRENCIES = {"SPY": "USD", "SAP": "EUR", "SHEL": "GBp"}
WEIGHTS = {"SPY": 0.4, "SAP": 0.25, "SHEL": 0.25}
POSITIONS = {"SPY": 20, "SAP": 30, "SHEL": 400}
CASH, DEPOSIT, MIN_FEE, FEE_BPS, REBALANCE_DAYS = 20_000, 500, 5, 10, 21
ECB_FILE = "abroad/eurofxref-hist.csv"


def read_shares(data):
    """Return each share's opens and closes as traded, and the dividends that its adjusted closes imply."""
    frames = {}
    for name, path in FILES.items():
        frame = pd.read_csv(data / path, index_col="date", parse_dates=True).dropna()
        factors = frame.adj_close / frame.close
        dividends = (frame.close.shift() * (1 - factors.shift() / factors)).round(4)
        frames[name] = frame[["open", "close"]].assign(dividend=dividends.where(dividends > 0.05, 0.0))
    return frames


def replay_book(data, shares, start, end, rebalance_every, state=None):
    config = {
        "fx": dict.fromkeys(["EURUSD", "EURGBP"], f"file:{data / ECB_FILE}"),
        "instruments": {
            name: {"kind": "equity", "source": frame, "prices": "raw", "currency": CURRENCIES[name]}
            for name, frame in shares.items()
        },
        "books": {
            "b": {
                "strategy": "fixed",
                "params": {"weights": WEIGHTS},
                "rebalance_every": rebalance_every,
                "currency": "EUR",
                "cash": CASH,
                "positions": POSITIONS,
                "deposit": {"amount": DEPOSIT, "every": "month"},
                "fee_min": MIN_FEE,
                "fee_bps": FEE_BPS,
                "slippage_bps": 0,
                "dividends": "cash",
            }
        },
    }
    return api.replay(config, start=start, end=end, state=state)


def round_cents(amount):
    return Decimal(amount).quantize(Decimal("0.01"), ROUND_HALF_UP)


def test_three_months_match_decimal_calculation(data, tmp_path):
    """The quarter has a dividend of each share, and days on which only some markets are open."""
    shares, start, end = read_shares(data), "2023-03-01", "2023-05-31"
    with (data / ECB_FILE).open() as file:
        ecb_rows = {row["Date"]: row for row in csv.DictReader(file)}
    bars = {
        name: {
            f"{date:%F}": [Decimal(str(value)) for value in row]
            for date, *row in frame[start:end].itertuples()
        }
        for name, frame in shares.items()
    }
    dates = sorted({date for rows in bars.values() for date in rows})
    common_dates = [date for date in dates if all(date in rows for rows in bars.values())]
    cash, quantities, orders, closes, expected = Decimal(CASH), dict(POSITIONS), {}, {}, []
    for index, date in enumerate(dates):
        rates = ecb_rows[max(day for day in ecb_rows if day <= date)]
        units_per_euro = {"SPY": Decimal(rates["USD"]), "SAP": 1, "SHEL": 100 * Decimal(rates["GBP"])}
        if index and date[:7] != dates[index - 1][:7]:
            cash += DEPOSIT
        fees = 0
        for name in (name for name in bars if date in bars[name]):
            open_price, closes[name], dividend = bars[name][date]
            if index:
                cash += round_cents(quantities[name] * dividend / units_per_euro[name])
            if trade := orders.pop(name, 0):
                value = trade * open_price / units_per_euro[name]
                fee = round_cents(max(abs(value) * FEE_BPS / 10_000, MIN_FEE))
                cash, fees = cash - round_cents(value) - fee, fees + fee
                quantities[name] += trade
        prices = {name: closes[name] / units_per_euro[name] for name in bars}
        equity = cash + sum(round_cents(quantities[name] * prices[name]) for name in bars)
        if date in common_dates[::REBALANCE_DAYS]:
            orders = {
                name: int(Decimal(str(WEIGHTS[name])) * equity / prices[name]) - quantities[name]
                for name in bars
            }
        expected.append((date, float(equity), float(cash), float(fees)))

    results = replay_book(data, shares, start, end, REBALANCE_DAYS, tmp_path / "state")
    daily = results.equity
    assert [*zip(daily.date.astype(str), daily.equity, daily.cash, daily.fees, strict=True)] == expected
    assert (daily.dividends > 0).sum() == 3
    assert results.fills.query("reason != 'opening'").fee.min() == MIN_FEE < results.fills.fee.max()
    assert verify_ledger(tmp_path / "state", strict=True).startswith(f"verified {len(dates)} days")


def test_ten_years_match_pandas(data):
    shares, start, end = read_shares(data), "2014-01-02", "2023-12-29"
    opens, closes, dividends = (
        pd.DataFrame({name: frame[column] for name, frame in shares.items()})[start:end]
        for column in ("open", "close", "dividend")
    )
    ecb = pd.read_csv(data / ECB_FILE, index_col="Date", parse_dates=True).sort_index()
    rates = pd.DataFrame({"SPY": 1 / ecb.USD, "SAP": 1.0, "SHEL": 0.01 / ecb.GBP})
    rates = rates.reindex(closes.index, method="ffill")
    prices = closes.ffill() * rates
    is_new_month = closes.index.to_series().dt.month.diff().fillna(0) != 0
    cash, quantities, orders, equities, holdings = CASH, np.array([*POSITIONS.values()]), np.zeros(3), [], []
    rows = zip(
        (opens * rates).values, prices.values, (dividends.fillna(0) * rates).values, is_new_month, strict=True
    )
    for open_prices, close_prices, payouts, has_deposit in rows:
        cash += DEPOSIT * has_deposit + (quantities * payouts).round(2).sum()
        trades = np.where(np.isnan(open_prices), 0, orders)
        values = (trades * open_prices)[trades != 0]
        cash -= (values.round(2) + np.maximum(abs(values) * FEE_BPS / 1e4, MIN_FEE).round(2)).sum()
        quantities = quantities + trades
        equities.append(cash + (quantities * close_prices).round(2).sum())
        holdings.append(quantities)
        orders = np.floor(np.array([*WEIGHTS.values()]) * equities[-1] / close_prices) - quantities
    currency_moves = ((prices * np.array(holdings)).shift() * rates.pct_change()).sum(axis=1)

    daily = replay_book(data, shares, start, end, rebalance_every=1).equity
    assert daily.equity.tolist() == pytest.approx(equities, abs=0.1)
    assert daily.currency_moves.tolist() == pytest.approx(currency_moves.tolist(), abs=0.02)
