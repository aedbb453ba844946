"""Which inputs a live desk stores, and when, as its price files grow and change."""

import numpy as np
import pytest

import paperdesk
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import InputError
from paperdesk.market.calendar import format_day
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    read_alert_rows,
    read_table,
    run_cycle,
    select_rows,
    write_instrument,
)


@pytest.fixture
def desk(tmp_path):
    class FileDesk:
        state = tmp_path / "state"

        def run_at(self, now, **prices):
            """Write `prices` to files, and run a cycle at the time `now`."""
            instruments = {
                name: write_instrument(tmp_path, name, frame, "crypto" if name == "COIN" else "equity")
                | ({"prices": "raw"} if "dividends" in frame else {})
                for name, frame in prices.items()
            }
            books = {"b": {"strategy": "buy-and-hold", "dividends": "cash", "risk": {"enabled": False}}}
            return run_cycle(
                {"start": "2024-01-02", "instruments": instruments, "books": books}, self.state, now=now
            )

        def __getitem__(self, name):
            return read_table(self.state, name)

        @property
        def last_day(self):
            return select_rows(self["equity"], "date")[-1][0]

    return FileDesk()


FUND = generate_bars(0, "2023-12-01", "2024-02-29").round(2)
COIN = generate_bars(1, "2023-12-01", "2024-02-29", weekends=True).round(2)


def test_last_bar_is_stored_only_when_finished(desk):
    unfinished = COIN[:"2024-01-10"].copy()
    unfinished.loc["2024-01-10", "close"] = 1
    upcoming = desk.run_at("2024-01-11T00:29Z", COIN=unfinished)
    assert desk.last_day == "2024-01-09"
    assert (format_day(upcoming.day), upcoming.due_time.isoformat()) == (
        "2024-01-10",
        "2024-01-11T00:30:00+00:00",
    )
    desk.run_at("2024-01-11T00:30Z", COIN=COIN[:"2024-01-10"])
    assert select_rows(desk["bars"], "date", "close")[-1] == ("2024-01-10", COIN.close["2024-01-10"])


def test_days_are_labelled_live_or_caught_up(desk):
    desk.run_at("2024-01-04T01:00Z", FUND=FUND)
    desk.run_at("2024-01-06T09:00Z", FUND=FUND)
    desk.run_at("2024-01-09T20:00Z", FUND=FUND)
    assert select_rows(desk["days"], "date", "label", "decided_at") == [
        ("2024-01-02", "caught-up", "2024-01-04T01:00:00Z"),
        ("2024-01-03", "live", "2024-01-04T01:00:00Z"),
        ("2024-01-04", "caught-up", "2024-01-06T09:00:00Z"),
        ("2024-01-05", "live", "2024-01-06T09:00:00Z"),
        ("2024-01-08", "caught-up", "2024-01-09T20:00:00Z"),
    ]


def test_missing_bar_is_awaited_until_later_bar_confirms_gap(desk):
    upcoming = desk.run_at("2024-01-12T01:00Z", FUND=FUND[:"2024-01-09"], COIN=COIN)
    assert desk.last_day == "2024-01-09"
    assert upcoming.due_time.isoformat() == "2024-01-12T01:15:00+00:00"
    desk.run_at("2024-01-12T01:15Z", FUND=FUND[FUND.index != "2024-01-10"], COIN=COIN)
    assert desk.last_day == "2024-01-11"
    assert desk["alerts"].kind.tolist() == ["stale", "stale-cleared"]


def test_desk_continues_with_one_alert_after_grace_period(desk):
    for now, last_day in [("01-14T23:59", "01-09"), ("01-15T00:31", "01-14"), ("01-31T01:00", "01-30")]:
        desk.run_at(f"2024-{now}Z", FUND=FUND[:"2024-01-09"], COIN=COIN)
        assert desk.last_day == f"2024-{last_day}"
    assert select_rows(desk["alerts"].query("instrument == 'FUND'"), "date", "kind") == [
        ("2024-01-10", "stale")
    ]
    assert select_rows(desk["positions"], "instrument", "price")[-1] == ("FUND", FUND.close["2024-01-09"])


def test_desk_pauses_when_no_source_has_new_bars(desk):
    desk.run_at("2024-02-20T01:00Z", FUND=FUND[:"2024-01-09"], COIN=COIN[:"2024-01-09"])
    desk.run_at("2024-02-21T01:00Z", FUND=FUND, COIN=COIN)
    assert desk.last_day == "2024-02-20"
    assert desk["alerts"].kind.tolist() == ["stale"] * 2 + ["stale-cleared"] * 2 and desk["revisions"].empty


def test_revision_is_logged_once_and_keeps_stored_bars(desk):
    desk.run_at("2024-01-10T01:00Z", FUND=FUND)
    stored_bars, revised = desk["bars"], FUND.copy()
    revised["close"] *= 1 + 1e-7
    revised.loc["2024-01-09", "close"] = 5
    desk.run_at("2024-01-11T01:00Z", FUND=revised)
    desk.run_at("2024-01-12T01:00Z", FUND=revised)
    assert desk["bars"][: len(stored_bars)].equals(stored_bars)
    assert select_rows(desk["revisions"], "date", "sealed", "revised") == [
        ("2024-01-09", FUND.close["2024-01-09"], 5)
    ]
    assert desk["alerts"].kind.tolist() == ["revised"]
    assert desk["bars"].close.iloc[-1] == pytest.approx(FUND.close["2024-01-11"])


def test_rescaled_download_causes_no_price_jump(desk):
    desk.run_at("2024-01-10T01:00Z", FUND=FUND)
    desk.run_at("2024-01-20T01:00Z", FUND=FUND * 0.99)
    desk.run_at("2024-01-30T01:00Z", FUND=FUND * 0.25)
    assert desk["bars"].close.tolist() == pytest.approx(FUND.close[:"2024-01-29"].tolist())
    desk.run_at("2024-01-31T01:00Z", FUND=FUND * 0.25)
    assert desk["revisions"].empty
    assert [message.split()[-1] for (message,) in read_alert_rows(desk.state, "message")] == ["1.01", "4"]


def test_late_dividend_is_booked_once_even_if_redated(desk):
    def add_dividend(date):
        return FUND.assign(dividends=(FUND.index == date) * 0.5)

    desk.run_at("2024-01-10T01:00Z", FUND=add_dividend("2030-01-01"))
    desk.run_at("2024-01-11T01:00Z", FUND=add_dividend("2024-01-08"))
    desk.run_at("2024-01-12T01:00Z", FUND=add_dividend("2024-01-08"))
    desk.run_at("2024-01-13T01:00Z", FUND=add_dividend("2024-01-12"))
    assert select_rows(desk["actions"], "date", "ex_date", "value") == [("2024-01-10", "2024-01-08", 0.5)]
    assert desk["equity"].dividends.sum() == desk["positions"].quantity.iloc[-1] * 0.5
    assert verify_ledger(desk.state).startswith("verified")


def test_late_action_applies_to_position_before_ex_date(desk):
    flat = FUND.assign(open=50, close=np.where(FUND.index < "2024-01-02", 75, 50), dividends=0, splits=0)
    desk.run_at("2024-01-04T01:00Z", FUND=flat)
    is_ex_date = flat.index == "2024-01-02"
    desk.run_at("2024-01-05T01:00Z", FUND=flat.assign(dividends=is_ex_date * 2, splits=is_ex_date * 1.5))
    assert select_rows(desk["positions"], "quantity") == [(19_994,), (19_994,)]
    assert desk["equity"].dividends.sum() == 0
    assert desk["alerts"].kind.tolist() == ["late", "late"]


def test_late_split_restores_position_value(desk):
    flat = FUND[["close"]].assign(close=np.where(FUND.index < "2024-01-05", 100, 50), dividends=0)
    desk.run_at("2024-01-09T01:00Z", FUND=flat)
    desk.run_at("2024-01-10T01:00Z", FUND=flat.assign(splits=(flat.index == "2024-01-05") * 2))
    assert desk["equity"].equity.iloc[-1] == desk["equity"].equity.iloc[1]


def test_instrument_resuming_after_grace_period_is_awaited_again(desk):
    desk.run_at("2024-01-23T01:00Z", FUND=FUND[:"2024-01-09"], COIN=COIN)
    desk.run_at("2024-01-24T01:00Z", FUND=FUND[:"2024-01-22"], COIN=COIN)
    assert desk.last_day == "2024-01-22"


def test_grace_period_starts_at_first_failure_and_source_can_be_replaced(tmp_path):
    instruments = {
        "F": write_instrument(tmp_path, "F", FUND),
        "C": write_instrument(tmp_path, "C", COIN, "crypto"),
    }
    config = {"start": "2024-01-02", "instruments": instruments, "books": {"b": {"strategy": "equal-weight"}}}
    state = tmp_path / "state"
    run_cycle(config, state, now="2024-01-05T01:00Z")
    (tmp_path / "F.csv").unlink()
    for now in ("2024-01-20T01:00Z", "2024-01-23T01:00Z", "2024-01-24T00:45Z", "2024-01-24T01:00Z"):
        with pytest.raises(InputError, match="No such file"):
            run_cycle(config, state, now=now)
    run_cycle(config, state, now="2024-01-24T01:15Z")
    assert select_rows(read_table(state, "equity"), "date")[-1] == ("2024-01-23",)
    assert read_alert_rows(state, "date", "instrument", "kind") == [
        ("2024-01-05", "F", "missing-bar"),
        ("2024-01-24", "", "source-failed"),
    ]
    instruments["F"] = write_instrument(tmp_path, "elsewhere", FUND)
    run_cycle(config, state, now="2024-01-25T01:00Z")
    assert select_rows(read_table(state, "bars"), "date", "instrument")[-1] == ("2024-01-24", "F")
    assert verify_ledger(state).startswith("verified")


def test_rebalance_days_do_not_depend_on_whether_halted_file_resumes(tmp_path):
    def replay_targets(fund):
        instruments = {
            "F": write_instrument(tmp_path, "F", fund),
            "C": write_instrument(tmp_path, "C", COIN, "crypto"),
        }
        books = {"b": {"strategy": "equal-weight", "rebalance_every": 5}}
        return paperdesk.replay(
            {"instruments": instruments, "books": books}, start="2024-01-02", end="2024-02-09"
        ).targets

    halted = replay_targets(FUND[:"2024-01-09"])
    assert halted.date.nunique() == 6
    assert halted.equals(replay_targets(FUND[(FUND.index <= "2024-01-09") | (FUND.index > "2024-02-20")]))


def test_hashes_do_not_depend_on_cash_rate_span_boundaries(tmp_path):
    rates = write_instrument(tmp_path, "rates", FUND[["close"]] / 20)["source"]
    instruments = {"C": write_instrument(tmp_path, "C", COIN, "crypto")}
    config = build_fixed_weight_config(instruments, {"C": 0.5}) | {"cash_rate": rates}
    for day in range(4, 11):
        run_cycle(config, tmp_path / "daily", f"2024-01-{day:02}")
    run_cycle(config, tmp_path / "single-span", "2024-01-10")
    daily, single_span = (
        read_table(tmp_path / name, "days").hash.tolist() for name in ("daily", "single-span")
    )
    assert daily == single_span and read_table(tmp_path / "daily", "equity").interest.iloc[1:].all()
