"""Files that name the contract to hold on each day, as pysystemtrade's do."""

import numpy as np
import pandas as pd
import pytest

import paperdesk
from paperdesk.engine.verify import verify_ledger
from tests.helpers import (
    build_fixed_weight_config,
    build_spread,
    read_exports,
    run_cycle,
    select_rows,
)

PRICES = """DATETIME,CARRY,CARRY_CONTRACT,PRICE,PRICE_CONTRACT,FORWARD,FORWARD_CONTRACT
2024-07-02 23:00:00,,20240500,400,20240700,370,20241200
2024-07-03 23:00:00,,20240500,402,20240700,372,20241200
2024-07-05 23:00:00,,20240500,406,20240700,376,20241200
2024-07-08 23:00:00,,20240500,408,20240700,378,20241200
2024-07-09 23:00:00,,20240700,380,20241200,,20250700
2024-07-10 23:00:00,,20240700,382,20241200,,20250700
"""


def build_config(directory, text=PRICES, root="QA", **instrument):
    """Return a book that buys 50 contracts, each with a multiplier of 50."""
    (directory / "A.csv").write_text(text)
    future = {"kind": "future", "root": root, "source": f"file:{directory}/A.csv"} | instrument
    config = build_fixed_weight_config({"A": future}, {"A": 1}, start="2024-07-02", cash=1e6, fill="close")
    return config | {"roots": {"QA": {"multiplier": 50}}}


@pytest.mark.parametrize("root", ["QA", "ZW"])
def test_roll_follows_file_and_books_no_gap(tmp_path, root):
    result = paperdesk.replay(build_config(tmp_path, root=root))
    assert result.equity.equity.iloc[-1] == 1_000_000 + 50 * 50 * ((408 - 400) + (382 - 378))
    assert select_rows(result.fills, "date", "contract", "quantity")[1:] == [
        ("2024-07-09", f"{root}N24", -50),
        ("2024-07-09", f"{root}Z24", 50),
    ]
    assert result.alerts.empty


@pytest.mark.parametrize(
    ("carry", "points", "alert_kinds"), [("411", 11 + 2, []), ("", 8 + 2, ["estimated"])]
)
def test_roll_without_forward_price_uses_carry_or_last_close(tmp_path, carry, points, alert_kinds):
    text = PRICES.replace(",378,", ",,").replace(",,20240700,380", f",{carry},20240700,380")
    result = paperdesk.replay(build_config(tmp_path, text))
    assert result.equity.equity.iloc[-1] == 1_000_000 + 2_500 * points
    assert result.alerts.kind.tolist() == alert_kinds


def test_intraday_rows_use_last_daily_price(tmp_path):
    text = PRICES + "2024-07-10 15:00:00,,20240700,390,20241200,,20250700\n"
    text += "2024-07-10 23:30:00,,20240700,,20241200,391,20250700\n"
    assert paperdesk.replay(build_config(tmp_path, text)).equity.equity.iloc[-1] == 1_030_000


def test_contract_column_with_one_row_per_day_names_held_contract(tmp_path):
    text = "date,contract,close\n2024-07-02,N24,400\n2024-07-03,N24,402\n"
    text += "2024-07-05,Z24,370\n2024-07-08,Z24,371\n"
    assert paperdesk.replay(build_config(tmp_path, text)).equity.equity.iloc[-1] == 1_000_000 + 2_500 * 3


def test_live_desk_on_growing_file_equals_replay(tmp_path):
    paperdesk.replay(build_config(tmp_path, root="ZW"), state=tmp_path / "whole")
    lines = PRICES.splitlines(keepends=True)
    for line_count in range(2, len(lines) + 1):
        config = build_config(tmp_path, "".join(lines[:line_count]), root="ZW")
        run_cycle(config, tmp_path / "live", lines[line_count - 1][:10])
    assert read_exports(tmp_path / "live") == read_exports(tmp_path / "whole")
    assert verify_ledger(tmp_path / "live").startswith("verified")


def test_unusable_settings_are_rejected(tmp_path):
    with pytest.raises(paperdesk.PaperdeskError, match="remove `months`"):
        paperdesk.replay(build_config(tmp_path, months="Z"))
    with pytest.raises(paperdesk.PaperdeskError, match=r"set roots\.QA\.last_trade"):
        paperdesk.replay(build_config(tmp_path, "date,close\n2024-07-02,400\n"))
    config = build_config(tmp_path)
    future = config["instruments"]["A"]
    with pytest.raises(paperdesk.PaperdeskError, match="legs of a spread roll together"):
        paperdesk.replay(config | {"instruments": {"A": build_spread((future, 1), (future, -1, 1))}})


def test_profit_on_real_file_equals_price_changes_within_contracts(data):
    path = data / "curves/SP500.csv"
    future = {"kind": "future", "root": "ES", "source": f"file:{path}"}
    config = build_fixed_weight_config({"A": future}, {"A": 0.01}, start="2000-01-03", cash=1e8, fill="close")
    result = paperdesk.replay(config | {"roots": {"ES": {"multiplier": 50}}})

    prices = pd.read_csv(path, index_col="date").dropna(subset="PRICE")["2000-01-03":]
    is_roll = prices.PRICE_CONTRACT.diff() != 0
    points = (prices.PRICE - np.where(is_roll, prices.FORWARD.shift(), prices.PRICE.shift())).sum()
    (quantity,) = set(result.positions.quantity)
    assert result.equity.equity.iloc[-1] - 1e8 == pytest.approx(quantity * 50 * points, abs=0.01)
    assert (result.fills.reason == "roll").sum() == 2 * (is_roll.sum() - 1)
