from datetime import datetime

import pandas as pd
import pytest

from paperdesk.adapters.yahoo_calendars import _MARKETS, get_trading_hours
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import InputError
from paperdesk.market.calendar import Span, TradingHours, format_days, list_calendar_names, to_day
from tests.helpers import generate_bars, read_table, run_cycle, select_rows, write_instrument

US_HOLIDAYS = pd.to_datetime(["2023-11-23", "2023-12-25", "2024-01-01", "2024-01-15"])


def build_config(start, currency="USD", **instruments):
    """Return a desk with one book for each instrument. A string is a Yahoo symbol."""
    tables = {
        name: {"kind": "equity", "source": f"yahoo:{table}"} if isinstance(table, str) else table
        for name, table in instruments.items()
    }
    books = {
        name: {"strategy": "equal-weight", "instruments": [name], "currency": currency} for name in tables
    }
    return {"start": start, "instruments": tables, "books": books}


def read_alerts(state):
    return select_rows(read_table(state, "alerts"), "instrument", "kind")


def read_labels(state):
    return dict(select_rows(read_table(state, "days"), "date", "label"))


def list_weekdays(first, last, weekmask="Mon Tue Wed Thu Fri"):
    return pd.bdate_range(first, last, freq="C", weekmask=weekmask).strftime("%Y-%m-%d").tolist()


@pytest.mark.parametrize(
    ("exchange", "zone", "date", "expected"),
    [
        ("NYQ", "America/New_York", "2024-11-29", "2024-11-29T18:00Z"),  # an early close
        ("ASX", "Australia/Sydney", "2024-07-01", "2024-07-01T06:30Z"),  # an auction and delayed quotes
        ("MIL", "Europe/Zurich", "2024-08-01", "2024-08-01T16:00Z"),  # a holiday in Zurich only
        ("FRA", "Europe/Berlin", "2024-07-01", "2024-07-01T22:00Z"),  # evening trading
        ("DOH", "Asia/Riyadh", "2024-07-01", "2024-07-01T21:00Z"),  # no calendar
    ],
)
def test_close_time_of_yahoo_exchange(exchange, zone, date, expected):
    metadata = {"exchangeName": exchange, "exchangeTimezoneName": zone, "instrumentType": "EQUITY"}
    assert get_trading_hours(metadata).get_close_time(to_day(date)) == datetime.fromisoformat(expected)


def test_every_mapped_calendar_exists():
    assert set(_MARKETS) <= set(list_calendar_names())


def test_weekdays_expected_after_last_calendar_year():
    hours, day = TradingHours(calendar="XSAU"), to_day("2090-01-02")
    assert format_days(hours.get_sessions(Span(day, day))) == ["2090-01-02"]
    assert not hours.has_known_holidays(day)


def test_unknown_calendar_refused(tmp_path):
    fund = write_instrument(tmp_path, "A", generate_bars(0, "2024-01-01", "2024-01-09"), calendar="XETRA")
    with pytest.raises(InputError, match=r"instruments.A.calendar: .*XETRA.*XETR"):
        run_cycle(build_config("2024-01-02", A=fund), tmp_path / "state")


@pytest.mark.parametrize("zone", ["Asia/Riyadh", "Asia/Qatar", None], ids=["calendar", "no calendar", "file"])
def test_sunday_to_thursday_week_raises_no_alert(tmp_path, yahoo, zone):
    sessions = list_weekdays("2025-02-02", "2025-02-16", "Sun Mon Tue Wed Thu")
    for date in pd.date_range("2025-02-05", "2025-02-16"):
        closes = {session: 30.0 for session in sessions if session <= str(date.date())}
        if zone:
            yahoo.serve_symbol("G", closes, currency="SAR", exchangeTimezoneName=zone)
        table = (
            "G"
            if zone
            else write_instrument(tmp_path, "G", pd.Series(closes, name="close").rename_axis("date"))
        )
        for hours in [21.6] if zone else [24.6, 37]:
            now = f"{date + pd.Timedelta(hours=hours)}Z"
            run_cycle(build_config("2025-02-05", "SAR", G=table), tmp_path / "state", now=now)
    assert read_labels(tmp_path / "state") == dict.fromkeys(sessions[3:], "live")
    assert read_alerts(tmp_path / "state") == []


def test_xetra_holiday_raises_no_alert(tmp_path, yahoo):
    sessions = [date for date in list_weekdays("2025-04-22", "2025-05-02") if date != "2025-05-01"]
    for now in ["2025-04-30T22:30Z", "2025-05-01T22:30Z", "2025-05-02T11:00Z", "2025-05-02T22:30Z"]:
        closes = {date: 250.0 for date in sessions if date <= now}
        yahoo.serve_symbol("SAP.DE", closes, currency="EUR", exchangeTimezoneName="Europe/Berlin")
        next_cycle = run_cycle(build_config("2025-04-30", "EUR", SAP="SAP.DE"), tmp_path / "state", now=now)
        assert next_cycle.due_time.date().isoformat() in ("2025-05-02", "2025-05-05")
    assert read_alerts(tmp_path / "state") == []


def test_closed_market_does_not_delay_open_one(tmp_path, yahoo):
    yahoo.serve_symbol("US", dict.fromkeys(list_weekdays("2024-01-09", "2024-01-12"), 10.0))
    closes = dict.fromkeys(list_weekdays("2024-01-09", "2024-01-15"), 10.0)
    yahoo.serve_symbol("UK", closes, exchangeTimezoneName="Europe/London")
    run_cycle(build_config("2024-01-12", US="US", UK="UK"), tmp_path / "state", now="2024-01-15T17:31Z")
    assert read_labels(tmp_path / "state")["2024-01-15"] == "live"


def run_fund_and_coin(directory, fund_bars, now, **settings):
    """Run a cycle in which the coin's file is up to date."""
    coin_bars = generate_bars(1, "2023-12-01", "2024-01-31", weekends=True)[: now[:10]][:-1]
    fund = write_instrument(directory, "FUND", fund_bars, **settings)
    config = build_config(
        "2024-01-12", FUND=fund, COIN=write_instrument(directory, "COIN", coin_bars, "crypto")
    )
    return run_cycle(config, directory / "state", now=now)


@pytest.mark.parametrize(
    ("first_date", "settings", "time"),
    [("2023-11-01", {}, "00:31"), ("2024-01-10", {}, "11:46"), ("2024-01-10", {"calendar": "NYSE"}, "00:31")],
    ids=["inferred", "possible", "configured"],
)
def test_holiday_in_file_delays_no_book(tmp_path, first_date, settings, time):
    bars = generate_bars(0, first_date, "2024-01-16").drop(US_HOLIDAYS, errors="ignore")
    for now in [
        *(f"2024-01-{day}T00:31Z" for day in (13, 14, 15)),
        f"2024-01-16T{time}Z",
        "2024-01-16T15:00Z",
    ]:
        run_fund_and_coin(tmp_path, bars[:"2024-01-12"], now, **settings)
    run_fund_and_coin(tmp_path, bars, "2024-01-17T00:31Z", **settings)
    assert read_labels(tmp_path / "state") == {f"2024-01-{day}": "live" for day in range(12, 17)}
    assert read_alerts(tmp_path / "state") == []


def test_next_day_skips_possible_holiday(tmp_path):
    fund = write_instrument(tmp_path, "A", generate_bars(0, "2024-01-02", "2024-01-12"))
    next_cycle = run_cycle(build_config("2024-01-12", A=fund), tmp_path / "state", now="2024-01-16T15:00Z")
    assert next_cycle.day == to_day("2024-01-16")
    assert next_cycle.due_time == datetime.fromisoformat("2024-01-16T15:15Z")


def test_file_that_stops_raises_one_alert_and_one_clearing(tmp_path):
    bars = generate_bars(0, "2023-11-01", "2024-01-24").drop(US_HOLIDAYS)

    def read_fund_alerts():
        return [kind for name, kind in read_alerts(tmp_path / "state") if name]

    for now in ["2024-01-17T00:31Z", "2024-01-18T00:31Z", "2024-01-18T11:59Z"]:
        run_fund_and_coin(tmp_path, bars[:"2024-01-16"], now)
    assert read_fund_alerts() == []
    for now in ["2024-01-18T12:01Z", "2024-01-20T00:31Z", "2024-01-24T00:31Z"]:
        run_fund_and_coin(tmp_path, bars[:"2024-01-16"], now)
        assert read_fund_alerts() == ["stale"]
    run_fund_and_coin(tmp_path, bars.drop(bars["2024-01-17":"2024-01-23"].index), "2024-01-25T00:31Z")
    assert read_fund_alerts() == ["stale", "stale-cleared"]
    (message,) = read_table(tmp_path / "state", "alerts").query("kind == 'stale'").message
    assert message == "FUND: the bar of 2024-01-17 is overdue; its source ends on 2024-01-16"


def test_alert_names_blank_close(tmp_path, yahoo):
    config, state = build_config("2025-06-03", A="A"), tmp_path / "state"
    yahoo.serve_symbol("A", {"2025-06-02": 10.0, "2025-06-03": 10.0, "2025-06-04": None})
    run_cycle(config, state, now="2025-06-04T20:31Z")
    assert read_alerts(state) == []
    run_cycle(config, state, now="2025-06-05T00:30Z")
    assert read_table(state, "alerts").message.tolist() == [
        "A: the bar of 2025-06-04 is overdue; its source lists that day with a blank close"
    ]


class LateFund:
    """A fund whose price is 100 plus the day of February, and is published on the next session's evening."""

    sessions = list_weekdays("2025-02-03", "2025-02-14")

    def __init__(self, yahoo, state, **instruments):
        self.yahoo, self.state = yahoo, state
        self.config = build_config("2025-02-05", FUND="FUND", **instruments)

    def run_sessions(self, indices, last_price_date="9999", dividends=()):
        for index in indices:
            dates = [date for date in self.sessions[:index] if date <= last_price_date]
            self.yahoo.serve_symbol(
                "FUND",
                {date: 100.0 + int(date[-2:]) for date in dates},
                [dividend for dividend in dividends if dividend[0] in dates],
                instrumentType="MUTUALFUND",
            )
            self.yahoo.serve_symbol("SHARE", dict.fromkeys(self.sessions[: index + 1], 50.0))
            run_cycle(self.config, self.state, now=f"{self.sessions[index]}T21:31Z")


@pytest.mark.parametrize("instruments", [{"SHARE": "SHARE"}, {}], ids=["beside share", "alone"])
def test_late_fund_delays_no_book(tmp_path, yahoo, instruments):
    desk = LateFund(yahoo, tmp_path / "state", **instruments)
    desk.run_sessions(range(2, 10), dividends=[("2025-02-11", 0.5)])
    labels = read_labels(desk.state)
    assert labels == dict.fromkeys(desk.sessions[2 if instruments else 3 :], "live")
    assert read_alerts(desk.state) == []
    bars = read_table(desk.state, "bars").query("instrument == 'FUND'")
    assert dict(zip(bars.date.dt.day, bars.close - 100, strict=True)) == (
        {3: 3, 4: 4, 6: 5, 7: 6, 10: 7, 11: 10, 12: 11, 13: 12, 14: 13}
    )
    assert select_rows(read_table(desk.state, "actions"), "date", "value") == [("2025-02-12", 0.5)]
    assert "recomputed 2025-02-05 to 2025-02-14" in verify_ledger(desk.state)


@pytest.mark.parametrize(("fill", "expected_price"), [("next", 107), ("close", 106)])
def test_late_fund_fills_at_first_price_after_decision(tmp_path, yahoo, fill, expected_price):
    desk = LateFund(yahoo, tmp_path / "state")
    desk.config["books"]["FUND"] |= {"fill": fill, "slippage_bps": 0}
    desk.run_sessions(range(2, 8))
    assert select_rows(read_table(desk.state, "fills"), "decided", "price")[0] == (
        "2025-02-06",
        expected_price,
    )


def test_late_fund_catches_up_without_revisions(tmp_path, yahoo):
    desk = LateFund(yahoo, tmp_path / "state", SHARE="SHARE")
    desk.run_sessions([2, 3, 7, 8, 9])
    bars = read_table(desk.state, "bars").query("instrument == 'FUND' and date > '2025-02-04'")
    assert dict(zip(bars.date.dt.day, bars.close - 100, strict=True)) == (
        {6: 5, 7: 7, 10: 10, 11: 11, 13: 12, 14: 13}
    )
    assert [kind for name, kind in read_alerts(desk.state) if name] == []


def test_fund_later_than_usual_raises_alert_and_delays_no_book(tmp_path, yahoo):
    desk = LateFund(yahoo, tmp_path / "state", SHARE="SHARE")
    desk.run_sessions(range(2, 9), last_price_date="2025-02-05")
    desk.run_sessions([9])
    assert set(read_labels(desk.state).values()) == {"live"}
    assert read_alerts(desk.state) == [("FUND", "stale"), ("FUND", "stale-cleared")]
