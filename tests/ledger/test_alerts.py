"""Deduplication and logging of alerts."""

import numpy as np
import pytest

from paperdesk.ledger.alerts import get_active_alerts, log_alerts, store_alerts
from paperdesk.ledger.database import Ledger
from paperdesk.market.alerts import Alert
from tests.helpers import generate_bars, generate_contract_chain, write_future
from tests.live_desk import PRICES


@pytest.fixture
def ledger():
    with Ledger.create_empty(None) as ledger:
        ledger.initialize_schema("live")
        yield ledger


def test_alerts_deduplicated_by_key_and_not_by_message(ledger):
    alert = Alert("2024-01-02", "", "A", "late", "original text", "dividend")
    assert store_alerts(ledger, [alert]) == [alert]
    assert store_alerts(ledger, [alert._replace(message="reworded text")]) == []
    distinct_alerts = [alert._replace(key="split"), alert._replace(date="2024-01-03")]
    assert store_alerts(ledger, distinct_alerts) == distinct_alerts


def test_restatement_raised_once_per_factor_across_dates(ledger):
    alert = Alert("2024-01-02", "", "A", "restated", "text", "2")
    later_alerts = [alert._replace(date="2024-01-03"), alert._replace(date="2024-01-04", key="4")]
    assert store_alerts(ledger, [alert, *later_alerts]) == [alert, later_alerts[1]]


def test_condition_can_begin_twice_on_one_date(ledger):
    alert = Alert("2024-01-02", "", "", "stale", "text")
    cleared = alert._replace(kind="stale-cleared")
    assert store_alerts(ledger, [cleared, alert, alert, cleared, alert]) == [alert, cleared, alert]
    assert get_active_alerts(ledger) == [alert]


def test_failure_raised_again_only_for_new_reason(ledger):
    messages = [
        "failed on 2024-01-02: HTTP 429 at 9.5",
        "failed on 2024-01-03: HTTP 429 at -1,010.25",
        "failed on 2024-01-04: HTTP 500 at 9.5",
        "failed on 2024-01-05: no file",
    ]
    alerts = [Alert("2024-01-02", "b", "", "strategy-failed", message) for message in messages]
    assert [bool(store_alerts(ledger, [alert])) for alert in alerts] == [True, False, True, True]
    assert get_active_alerts(ledger) == alerts[-1:]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("a\nforged \udce9 caf\xe9", "a\\nforged \\udce9 caf\xe9"),
        (
            "https://a.invalid/q?id=DGS10&apikey=abc123 failed",
            "https://a.invalid/q?id=DGS10&apikey=[secret] failed",
        ),
        ("with url: /q?k=0123456789abcdef (refused)", "with url: /q?k=[secret] (refused)"),
        ("ftp://me:hunter2@a.invalid:21/x", "ftp://me:[secret]@a.invalid:21/x"),
        ("https://a.invalid/bot12345:AbCdEfGhIjKlMnOp/send", "https://a.invalid/[secret]/send"),
        ("https://a.invalid/a.csv?token=${TOKEN}", "https://a.invalid/a.csv?token=${TOKEN}"),
    ],
)
def test_message_stored_as_one_line_without_url_keys(ledger, message, expected):
    store_alerts(ledger, [Alert("2024-01-02", "", "", "stale", message)])
    assert get_active_alerts(ledger)[0].message == expected


def test_each_condition_alerted_once_at_start_and_end(desk):
    bars = generate_bars(0, "2022-01-01", "2024-02-29", weekends=True, volatility=0.002)[["close"]]
    bars.loc["2024-01-05":] *= 0.8
    desk.add_instrument("A", bars)
    risk = {"regime_window": 5, "max_drawdown": 0.1, "cooldown": 3, "max_weight": 0.9}
    desk.books.clear()
    desk.add_user_strategy(
        "view.notes['leader'] = 'PPO' if day < 9 else 'A2C'; return {'A': 1 if day < 3 else 0.8}"
    )
    desk.books["own"] |= {"risk": risk, "instruments": ["A"]}
    prices = generate_contract_chain(
        "CL", "2023-12-01", "2024-02-29", lambda row, month_index: 70 + month_index
    )
    desk.instruments["WTI"] = write_future(desk.directory, "CL", prices)
    desk.add_book("oil", "buy-and-hold", instruments=["WTI"])
    desk.set_clock(2)
    with desk.start_daemon() as run_cycle_on:
        for day in [*range(2, 20), *range(22, 25)]:
            revised = PRICES["B"].close * np.where(PRICES["B"].index == "2024-01-03", 1 + (day > 6) / 100, 1)
            desk.add_instrument("B", revised.to_frame())
            run_cycle_on(day)
    counts = desk["alerts"].kind.value_counts().to_dict()
    condition_kinds = ["limit", "drawdown", "regime", "missed-day"]
    expected = [
        *condition_kinds,
        *(f"{kind}-cleared" for kind in condition_kinds),
        "agent-switch",
        "roll",
        "revised",
    ]
    assert counts == dict.fromkeys(expected, 1)


def test_log_counts_many_routine_alerts_and_lists_warnings(caplog):
    regime_alerts = [
        Alert(f"2024-01-{1 + index % 9:02}", "b", f"S{index}", "regime", "high volatility")
        for index in range(101)
    ]
    with caplog.at_level("INFO", "paperdesk"):
        log_alerts([*regime_alerts, Alert("2024-01-09", "b", "", "drawdown", "fell")])
        assert caplog.messages == ["routine alerts", "fell"] and caplog.records[0].count == 101
        log_alerts([alert._replace(date="2024-01-10") for alert in regime_alerts])
        assert caplog.messages[2:] == ["high volatility"] * 101
