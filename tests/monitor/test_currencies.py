"""Amounts are shown with the decimals of the book's currency."""

import pytest

from paperdesk.monitor.pnl import compute_instrument_pnl
from tests.helpers import build_fixed_weight_config, write_config, write_instrument
from tests.monitor.helpers import create_reader


@pytest.mark.parametrize(
    ("currency", "price", "equity", "fee", "pnl"),
    # Two units are bought with half of the cash, for a fee of 0.25%, and gain 10%.
    [("BTC", 0.025, "0.10487500", "0.00012500", "+0.00487500"), ("JPY", 25_000, "104,875", "125", "+4,875")],
)
def test_amounts_have_decimals_of_currency(currency, price, equity, fee, pnl, tmp_path, cli):
    prices = f"date,open,close\n2024-01-02,{price},{price}\n2024-01-03,{price},{price * 1.1:.10g}\n"
    instruments = {"A": write_instrument(tmp_path, "A", prices, "crypto", currency=currency)}
    config = build_fixed_weight_config(instruments, {"A": 0.5}, currency=currency, cash=4 * price, fee_bps=25)
    options = "-c", write_config(tmp_path, config), "--state", tmp_path / "state"
    assert equity in cli("replay", *options)[1].split()
    assert {equity, fee} <= set(cli("explain", "2024-01-03", *options)[1].split())
    cli("report", "-o", tmp_path / "report.html", *options)
    assert f">{pnl}<" in (tmp_path / "report.html").read_text()
    with create_reader(tmp_path / "state").open_snapshot() as snapshot:
        assert compute_instrument_pnl(snapshot, "b")["A"].total == pytest.approx(0.195 * price)
