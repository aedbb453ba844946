"""The hash chain, and `verify` within and across releases."""

import shutil

import pytest

from paperdesk.daemon import commands
from paperdesk.engine import pipeline, verify
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import PaperdeskError
from paperdesk.portfolio.strategies.baselines import EqualWeight
from paperdesk.versions import get_release_id
from tests.ledger.tampering import execute_ledger_edit


@pytest.fixture
def simulate_upgrade(monkeypatch):
    def simulate_upgrade():
        for module in (pipeline, verify):
            monkeypatch.setattr(module, "get_release_id", lambda: "9.0")

    return simulate_upgrade


def test_edit_detected_without_recomputation(desk, simulate_upgrade):
    desk.run_once(4)
    commands.submit_halt(desk.state, None, False, desk.set_clock(6))
    desk.run_once(9)
    simulate_upgrade()
    for statement, date in [
        ("UPDATE bars SET volume = 1 WHERE date = '2024-01-03'", "03"),
        ("UPDATE bars SET high = 999 WHERE date = '2023-12-10'", "01"),
        ("UPDATE fills SET price = price + 0.01 WHERE date = '2024-01-04'", "04"),
        ("DELETE FROM targets WHERE date = '2024-01-05'", "05"),
        ("UPDATE equity SET equity = equity + 1 WHERE date = '2024-01-02'", "02"),
        ("DELETE FROM commands", "06"),
        ("UPDATE configs SET body = body || ' '", "01"),
        ("DELETE FROM chain WHERE date = '2024-01-08'", "08"),
    ]:
        copy = shutil.copytree(desk.state, desk.directory / "copy", dirs_exist_ok=True)
        assert execute_ledger_edit(copy, statement)
        with pytest.raises(PaperdeskError, match=f"differs on 2024-01-{date}"):
            verify_ledger(copy)


def test_day_hash_independent_of_decision_time(desk):
    for day in (2, 3, 7):
        desk.run_once(day)
    hashes, desk.state = desk["days"].hash.tolist(), desk.directory / "late"
    desk.run_once(7, 20)
    assert desk["days"].hash.tolist() == hashes and len(set(hashes)) == 6


def test_verify_lists_recomputed_days_after_upgrade(desk, simulate_upgrade, monkeypatch):
    def decide_differently(self, view):
        return {"A": 0.3} if view.prices.index[-1].day >= 4 else decide(self, view)

    desk.run_once(7)
    simulate_upgrade()
    decide = EqualWeight.decide
    monkeypatch.setattr(EqualWeight, "decide", decide_differently)
    desk.run_once(10)
    last_hash = desk["days"].hash[8]
    summary, hash_line, *detail_lines = verify_ledger(desk.state).splitlines()
    assert summary == (
        "recomputed 6 of 9 days, through 2024-01-09; "
        "checked only the hash chain and the accounts for the other 3"
    )
    assert (
        hash_line
        == f"the hash chain and the accounts are consistent on every day; the last hash is {last_hash}"
    )
    assert [line.split(",")[0] for line in detail_lines] == [
        "recomputed 2024-01-01 to 2024-01-03",
        "could not recompute 2024-01-04 to 2024-01-06",
        "recomputed 2024-01-07 to 2024-01-09",
    ]


def test_strict_verify_passes_if_days_of_another_release_recompute(desk, simulate_upgrade, cli):
    desk.run_once(4)
    simulate_upgrade()
    desk.run_once(7)
    exit_code, output, _ = cli("verify", "--strict", "-c", desk.save_config())
    assert exit_code == 0 and output.startswith("verified 6 days")
    assert cli("verify", "-c", desk.save_config())[:2] == (0, output)


def test_only_strict_verify_fails_if_days_of_another_release_differ(desk, simulate_upgrade, cli, monkeypatch):
    desk.run_once(7)
    writer_release = get_release_id()
    simulate_upgrade()
    monkeypatch.setattr(EqualWeight, "decide", lambda self, view: {"A": 0.3})

    exit_code, output, _ = cli("verify", "-c", desk.save_config())
    assert exit_code == 0 and "verified" not in output
    assert output.startswith("recomputed 0 of 6 days")
    assert "could not recompute 2024-01-01 to 2024-01-06" in output

    exit_code, output, error_output = cli("verify", "--strict", "-c", desk.save_config())
    assert (exit_code, output) == (1, "")
    assert "differs on 2024-01-01: targets (book b, instrument A)" in error_output
    assert f"written by release {writer_release}" in error_output


@pytest.mark.parametrize("assignment", ["is_halted = 1", "exposures = '{}'"])
def test_edited_book_summary_detected(desk, assignment):
    desk.run_once(5)
    assert execute_ledger_edit(desk.state, f"UPDATE book_summaries SET {assignment}")
    with pytest.raises(PaperdeskError, match="2024-01-04: the books' saved state"):
        verify_ledger(desk.state)
