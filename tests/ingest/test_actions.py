"""Dividends, splits and restated histories, from the source to a book's equity."""

import numpy as np
import pandas as pd
import pytest

import paperdesk
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import InputError
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    read_alert_rows,
    read_table,
    run_cycle,
    select_rows,
    write_instrument,
)

DATES = pd.bdate_range("2023-12-01", "2024-12-31", name="date")


def build_flat_prices(dividends=(), splits=()):
    actions = {"dividends": pd.Series(dict(dividends)), "splits": pd.Series(dict(splits))}
    columns = {name: values.reindex(DATES.strftime("%F")).to_numpy(float) for name, values in actions.items()}
    return pd.DataFrame({"close": 100.0, **columns}, DATES).fillna(0)


def write_desk(directory, bars, kind="equity", **settings):
    """Return a book of 100,000 that buys A on 2024-01-03, and keeps its dividends."""
    instruments = {"A": write_instrument(directory, "A", bars, kind, **settings)}
    return build_fixed_weight_config(instruments, {"A": 1}, dividends="cash")


def replay_rows(directory, columns, rows, **settings):
    """Return the final equity. The first row is the bar of 2024-01-02 to 01-04; later weekdays follow."""
    dates = pd.bdate_range("2024-01-02", periods=len(rows) + 2).strftime("%F")
    lines = [f"{date},{row}\n" for date, row in zip(dates, [rows[0], rows[0], *rows], strict=True)]
    config = write_desk(directory, "".join([f"date,{columns}\n", *lines]), lot=0, **settings)
    return paperdesk.replay(config).equity.equity.iloc[-1]


@pytest.mark.parametrize(
    ("columns", "rows", "settings", "expected_equity"),
    [
        # A split of 1.25 and a fall of 12%.
        ("close,adj_close,splits", ["125,100,0", "88,88,1.25"], {}, 88_000),
        ("close,splits", ["100,0", "88,1.25"], {"prices": "split-adjusted"}, 88_000),
        # The earlier prices are not restated.
        ("close,adj_close,splits", ["120,120,0", "100,100,1.2"], {}, 100_000),
        # The adjusted close counts a capital gain twice, or the dividend excludes it.
        ("close,adj_close,dividends,capital_gains", ["100,86,0,0", "92,92,8,6"], {}, 100_000),
        ("close,adj_close,dividends,capital_gains", ["100,86,0,0", "86,86,8,6"], {}, 100_000),
        # The column that a file has shows which kind of action it omits.
        ("close,adj_close,splits", ["100,20,0", "20,20,0", "30,30,0"], {}, 110_000),
        ("close,adj_close,dividends", ["100,20,0", "20,20,0", "22,22,0"], {}, 110_000),
        # The adjusted close confirms a large dividend on a day when the price rises.
        ("close,adj_close,dividends", ["100,90,0", "100,100,10"], {}, 110_000),
    ],
)
def test_columns_and_settings_overrule_price_move(tmp_path, columns, rows, settings, expected_equity):
    assert replay_rows(tmp_path, columns, rows, **settings) == expected_equity


@pytest.mark.parametrize(
    ("columns", "rows", "settings", "answer", "expected_equity"),
    [
        ("close,dividends", ["100,0", "98.5,150"], {"prices": "raw"}, {"dividend": 1.5}, 100_000),
        ("close,dividends", ["100,0", "99.9,10"], {"prices": "raw"}, {"dividend": 0.1}, 100_000),
        ("close,adj_close", ["100,20", "20,20", "30,30"], {}, {"dividend": 80}, 110_000),
        ("close,adj_close", ["100,80", "80,80", "88,88"], {}, {"dividend": 20}, 108_000),
        ("close,adj_close", ["100,80", "80,80", "88,88"], {}, {"split": 1.25}, 110_000),
        ("close,adj_close,splits", ["100,100,0", "88,88,1.25"], {}, {"accept": True}, 88_000),
    ],
)
def test_ambiguous_action_is_refused_until_answered(
    tmp_path, columns, rows, settings, answer, expected_equity
):
    ((key, value),) = answer.items()
    with pytest.raises(InputError, match=f"date = 2024-01-05, {key} = {str(value).lower()} }}"):
        replay_rows(tmp_path, columns, rows, **settings)
    corrections = [{"date": "2024-01-05", **answer}]
    assert replay_rows(tmp_path, columns, rows, corrections=corrections, **settings) == expected_equity


def test_actions_reported_months_late_apply_to_holder_on_ex_date(tmp_path):
    def run_until(date, **actions):
        prices = build_flat_prices(**actions)
        prices.loc["2024-03-01":, "close"] = 80
        run_cycle(write_desk(tmp_path, prices, prices="raw"), tmp_path / "state", date)
        return read_table(tmp_path / "state", "equity").equity.iloc[-1]

    assert run_until("2024-09-30") == 80_000
    # The book bought 1,000 shares on the first ex-date, and the split makes them 1,250.
    dividends = {"2024-01-03": 3, "2024-02-01": 1, "2024-10-01": 2}
    for date in ("2024-10-01", "2024-10-02"):
        assert run_until(date, dividends=dividends, splits={"2024-03-01": 1.25}) == 100_000 + 1_000 + 2_500
    assert verify_ledger(tmp_path / "state").startswith("verified")


def test_redated_dividend_does_not_cancel_next_one(tmp_path):
    for date, ex_dates in [
        ("01-09", ["01-08"]),
        ("01-16", ["01-10", "01-15"]),
        ("01-17", ["01-10", "01-15"]),
    ]:
        prices = build_flat_prices({f"2024-{ex_date}": 1 for ex_date in ex_dates})
        run_cycle(write_desk(tmp_path, prices, prices="raw"), tmp_path / "state", f"2024-{date}")
    assert read_table(tmp_path / "state", "equity").dividends.sum() == 2_000


def test_revised_dividend_raises_one_alert(tmp_path):
    for date, amount in [("01-09", 1), ("01-10", 2), ("01-11", 2)]:
        config = write_desk(tmp_path, build_flat_prices({"2024-01-08": amount}), prices="raw")
        run_cycle(config, tmp_path / "state", f"2024-{date}")
    assert read_alert_rows(tmp_path / "state", "message") == [
        ("A: the source revised the dividend of 2024-01-08 from 1 to 2; the ledger is unchanged",)
    ]


def test_dividend_in_stored_adjusted_prices_is_not_paid_again(tmp_path):
    prices = build_flat_prices({"2024-02-01": 2})
    run_cycle(write_desk(tmp_path, prices[["close"]]), tmp_path / "state", "2024-06-28")
    prices.loc[:"2024-01-31", "close"] = 102
    run_cycle(write_desk(tmp_path, prices, prices="raw"), tmp_path / "state", "2024-07-05")
    assert read_table(tmp_path / "state", "actions").empty


@pytest.mark.parametrize("scale", [1.2, 30])
def test_prices_of_another_instrument_are_never_stored(tmp_path, scale):
    coin = generate_bars(1, "2023-11-01", "2024-02-29", weekends=True)
    other = generate_bars(7, "2023-11-01", "2024-02-29", weekends=True) * scale
    for date, bars in [("01-09", coin), ("01-10", other), ("01-25", other), ("02-05", coin)]:
        run_cycle(write_desk(tmp_path, bars[: f"2024-{date}"], "crypto"), tmp_path / "state")
    closes = read_table(tmp_path / "state", "bars").set_index("date").close
    np.testing.assert_allclose(closes, coin.close[closes.index])
    assert str(closes.index[-1].date()) == "2024-02-05"
    assert (
        "another instrument's prices"
        in dict(read_alert_rows(tmp_path / "state", "kind", "message"))["suspect-bar"]
    )


def test_rounded_download_with_revised_bar_is_rescaled(tmp_path):
    fund = generate_bars(0, "2023-11-01", "2024-02-29")[["close"]].round(2)
    run_cycle(write_desk(tmp_path, fund), tmp_path / "state", "2024-01-31")
    download = (fund / 20).round(2)
    download.loc["2024-01-17"] *= 1.03
    run_cycle(write_desk(tmp_path, download), tmp_path / "state", "2024-02-29")
    np.testing.assert_allclose(read_table(tmp_path / "state", "bars").close, fund.close, rtol=2e-3)


def build_yahoo_config(*symbols):
    instruments = {
        symbol: {"kind": "equity", "source": f"yahoo:{symbol}", "max_volume_share": 0} for symbol in symbols
    }
    return build_fixed_weight_config(instruments, {symbols[0]: 1}, dividends="cash")


def build_closes(close, first_date, last_date):
    return dict.fromkeys(pd.bdate_range(first_date, last_date).strftime("%F"), close)


def test_yahoo_actions_on_missing_row_keep_their_date(yahoo, tmp_path):
    config = build_yahoo_config("A")
    yahoo.serve_symbol("A", build_closes(100, "2024-01-02", "2024-01-08"))
    run_cycle(config, tmp_path, now="2024-01-08T22:00Z")
    closes = build_closes(50, "2024-01-02", "2024-01-08") | {"2024-01-10": 49, "2024-01-11": 54}
    yahoo.serve_symbol("A", closes, dividends=[("2024-01-09", 1)], splits=[("2024-01-09", 2)])
    run_cycle(config, tmp_path, now="2024-01-11T22:00Z")
    assert (
        select_rows(read_table(tmp_path, "actions"), "date", "ex_date") == [("2024-01-10", "2024-01-09")] * 2
    )
    assert read_table(tmp_path, "equity").equity.iloc[-1] == 110_000


@pytest.mark.parametrize(("earlier_close", "close"), [(80, 70), (100, 70), (80, 64), (100, 100)])
def test_stored_closes_show_whether_yahoo_restated_for_split(yahoo, tmp_path, earlier_close, close):
    config = build_yahoo_config("A")
    yahoo.serve_symbol("A", build_closes(100, "2024-01-02", "2024-01-08"))
    run_cycle(config, tmp_path, now="2024-01-08T22:00Z")
    closes = build_closes(earlier_close, "2024-01-02", "2024-01-08") | {"2024-01-09": close}
    yahoo.serve_symbol("A", closes, splits=[("2024-01-09", 1.25)])
    run_cycle(config, tmp_path, now="2024-01-09T22:00Z")
    assert read_table(tmp_path, "equity").equity.iloc[-1] == 1_250 * close


def test_split_listed_after_yahoo_restated_prices_keeps_equity(yahoo, tmp_path):
    for date, close, splits in [("08", 100, []), ("10", 50, []), ("11", 50, [2]), ("17", 50, [2])]:
        closes = build_closes(close, "2024-01-02", f"2024-01-{date}")
        yahoo.serve_symbol("A", closes, splits=[("2024-01-09", ratio) for ratio in splits])
        run_cycle(build_yahoo_config("A"), tmp_path, now=f"2024-01-{date}T22:00Z")
    assert select_rows(read_table(tmp_path, "equity"), "date", "equity")[-1] == ("2024-01-17", 100_000)
    assert set(read_table(tmp_path, "equity").equity) == {100_000}


def test_yahoo_is_asked_for_dividends_since_first_traded_day(yahoo, tmp_path):
    yahoo.serve_symbol("A", build_closes(100, "2024-01-02", "2024-06-27"))
    run_cycle(build_yahoo_config("A"), tmp_path, now="2024-06-27T22:00Z")
    yahoo.serve_symbol("A", build_closes(100, "2024-01-02", "2024-06-28"), dividends=[("2024-01-10", 1)])
    run_cycle(build_yahoo_config("A"), tmp_path, now="2024-06-28T22:00Z")
    start_times = [int(query["period1"]) for _, query in yahoo.requests if "period1" in query]
    assert start_times[-1] <= pd.Timestamp("2024-01-03", tz="UTC").timestamp()
    assert read_table(tmp_path, "equity").dividends.sum() == 1_000


def test_buy_and_hold_matches_adjusted_close_of_every_fund(data):
    errors = {}
    for path in sorted((data / "funds").glob("*.csv")):
        adjusted_closes = pd.read_csv(path, index_col="date").adj_close
        # The volume limit would spread the purchase of a new fund over several days.
        instrument = {"kind": "equity", "source": f"file:{path}", "lot": 0, "max_volume_share": 0}
        book = {"strategy": "buy-and-hold", "fee_bps": 0, "slippage_bps": 0, "fill": "close"}
        config = {"start": adjusted_closes.index[0], "instruments": {"A": instrument}, "books": {"b": book}}
        growth = paperdesk.replay(config).equity.equity.iloc[-1] / 1_000_000
        errors[path.stem] = growth / (adjusted_closes.iloc[-1] / adjusted_closes.iloc[0]) - 1
    assert errors and errors == pytest.approx(dict.fromkeys(errors, 0), abs=0.003)
