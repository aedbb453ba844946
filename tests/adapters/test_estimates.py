"""The estimated futures history that a book may trade on, and the presets that rely on it."""

import tomllib
from pathlib import Path

import pandas as pd
import pytest

import paperdesk
from paperdesk.cli.options import resolve_desk_preset
from paperdesk.config.loading import PRESETS_DIRECTORY, load_config, read_preset
from paperdesk.config.roots import get_built_in_spec
from tests.adapters.test_yahoo_futures import build_front_month, serve_futures
from tests.helpers import build_fixed_weight_config, build_spread, read_table, run_cycle, write_future

NOW = "2024-03-16T05:00Z"


def serve_future(yahoo, root, **settings):
    serve_futures(yahoo, "2024-03-15", root, get_built_in_spec(root).yahoo)
    return {"kind": "future", "root": root, "source": f"yahoo:{root}=F"} | settings


def build_config(future, start="2023-11-01"):
    return build_fixed_weight_config({"W": future}, {"W": 0.5}, start=start, cash=1e7)


@pytest.mark.parametrize(
    ("root", "settings", "reason"),
    [
        ("RB", {}, "estimates of RB are not known"),
        ("SI", {}, "estimates of SI are not known"),
        ("GC", {}, "need Yahoo's Treasury bill rate"),
        ("CL", {"roll_days": 15}, "hold only for its default"),
    ],
)
def test_unreliable_estimates_need_opt_in(yahoo, root, settings, reason):
    future = serve_future(yahoo, root, **settings)
    with pytest.raises(paperdesk.PaperdeskError, match=rf"{reason}.*allow_estimated = true.*instruments\.W"):
        paperdesk.replay(build_config(future))
    assert len(paperdesk.replay(build_config(future | {"allow_estimated": True})).fills)


def test_spread_and_file_without_opens_need_opt_in(tmp_path):
    future = write_future(tmp_path, "CL", build_front_month())
    assert len(paperdesk.replay(build_config(future)).fills)
    with pytest.raises(paperdesk.PaperdeskError, match="returns of a spread"):
        paperdesk.replay(build_config(build_spread((future, 1), (future, -1, 1))))
    with pytest.raises(paperdesk.PaperdeskError, match="without opening prices"):
        paperdesk.replay(build_config(write_future(tmp_path, "CL", build_front_month()[["close"]])))


def test_live_desk_warms_up_on_estimates_but_does_not_start_in_them(yahoo, tmp_path, cli):
    future, state = serve_future(yahoo, "RB"), tmp_path / "state"
    with pytest.raises(paperdesk.PaperdeskError, match="start on 2024-02-29 or later"):
        run_cycle(build_config(future), state, now=NOW)
    run_cycle(build_config(future, "2024-02-29"), state, now=NOW)
    assert read_table(state, "bars").estimated.any() and len(read_table(state, "fills"))

    (tmp_path / "other.toml").write_text(read_preset("trees"))
    arguments = ["replay", "-c", str(tmp_path / "other.toml"), "--from", str(state)]
    assert cli(*arguments)[0] == 0
    code, _, error = cli(*arguments, "--start", "2024-01-02")
    assert code == 2 and "allow_estimated" in error


def test_gold_estimate_deducts_previous_days_bill_rate(yahoo):
    future = serve_future(yahoo, "GC")
    yahoo.serve_symbol("^IRX", {"2023-10-31": 3.6, "2023-11-03": 7.2}, instrumentType="INDEX")
    prices = paperdesk.replay(build_config(future)).positions.set_index("date").price
    assert prices["2023-11-03"] / prices["2023-11-02"] == pytest.approx(1 / (1 + 0.036 / 360))
    assert prices["2023-11-06"] / prices["2023-11-03"] == pytest.approx(1 / (1 + 0.072 * 3 / 360))


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS_DIRECTORY.glob("*.toml")))
def test_preset_replays_without_edits(yahoo, exchange, cli, preset):
    config = tomllib.loads(read_preset(preset))
    exchange("coinbase", "2023-11-01", "2024-03-15")
    closes = dict.fromkeys(pd.bdate_range("2023-10-02", "2024-03-15").strftime("%Y-%m-%d"), 5.0)
    yahoo.serve_symbol("^IRX", closes, instrumentType="INDEX")
    for instrument in config["instruments"].values():
        for leg in instrument.get("legs", [instrument]):
            if "root" in leg:
                serve_future(yahoo, leg["root"])
            else:
                yahoo.serve_symbol(leg["source"].removeprefix("yahoo:"), closes)
    assert cli("init", "--preset", preset)[0] == 0
    code, _, error = cli("replay", "-c", "paperdesk.toml", "--state", "state")
    assert code == 0, error
    assert set(read_table(Path("state"), "bars").instrument) == set(config["instruments"])
    assert len(read_table(Path("state"), "fills"))


def test_desk_started_from_earlier_default_preset_continues_without_file(yahoo, exchange, tmp_path):
    config = tomllib.loads(read_preset("default")) | {"start": "2024-03-12"}
    del config["instruments"]["WEAT"]
    config["instruments"] |= {"WHEAT": serve_future(yahoo, "ZW"), "WTI": serve_future(yahoo, "CL")}
    config["books"]["art-drl"]["strategy"] = "equal-weight"
    exchange("coinbase", "2024-03-01", "2024-03-15")
    for symbol in ("SPY", "GLD", "SLV"):
        yahoo.serve_symbol(symbol, {f"2024-03-{day}": 100.0 for day in range(11, 16)})
    run_cycle(config, tmp_path / "state", "2024-03-13", now=NOW)

    preset = load_config(tomllib.loads(read_preset("default")))
    run_cycle(resolve_desk_preset(preset, tmp_path / "state").table, tmp_path / "state", now=NOW)
    assert read_table(tmp_path / "state", "equity").date.max() == pd.Timestamp("2024-03-15")
    assert "config-changed" not in set(read_table(tmp_path / "state", "alerts").kind)
