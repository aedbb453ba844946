"""End-to-end tests of `reproduce` at a tiny size. On random walks, any predictive skill is leakage."""

import numpy as np
import pandas as pd
import pytest
import scipy.io

from paperdesk.config import models
from paperdesk.config.loading import PRESETS_DIRECTORY, load_config
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.market.calendar import Span, to_day
from paperdesk.research.papers import art_drl, mamr, nepo, trees
from paperdesk.research.papers.nepo_forecasts import Forecaster, compute_trailing_modes
from paperdesk.research.papers.study import Study, build_paper_config, load_market_data
from paperdesk.research.papers.trial import (
    compute_accuracy_interval,
    compute_classification_metrics,
    compute_net_returns,
    compute_return_metrics,
)
from paperdesk.signals.forest import Forest
from tests.helpers import generate_bars, to_bars


@pytest.fixture
def reproduce(cli, tmp_path):
    """Return a function that runs `reproduce` on random walks and returns a reader of its tables."""

    def run_reproduction(paper, symbols, start="2017-01-01", end="2020-03-31"):
        for seed, symbol in enumerate(symbols):
            generate_bars(seed, start, end, weekends="BTC" in symbol).round(4).to_csv(
                tmp_path / f"{symbol}.csv"
            )
        exit_code, stdout, stderr = cli("reproduce", paper, "--data", tmp_path)
        assert (exit_code, stderr) == (0, "") and "index.html" in stdout
        assert "Plotly.newPlot" in (tmp_path / "reproductions" / paper / "index.html").read_text()
        return lambda name: pd.read_csv(tmp_path / "reproductions" / paper / f"{name}.csv")

    return run_reproduction


def test_trees_accuracy_on_random_walks_requires_leakage(reproduce, monkeypatch, tmp_path):
    monkeypatch.setattr(trees, "SMALL_SIZE", trees.StudySize(10, 5, 20))
    monkeypatch.setattr(trees, "_HORIZONS", (10, 20))
    (tmp_path / "^IRX.csv").write_text("date,close\n2015-01-02,2\n")
    read_table = reproduce("trees", ["GLD", "SLV"], "2016-01-01", "2021-02-28")
    accuracy = read_table("forest").query("figure == 'accuracy' and horizon == 20")
    assert accuracy.protocol.mean() > 0.75 and accuracy.causal.mean() < 0.62
    assert (accuracy.low < accuracy.high).all() and accuracy.paper.notna().all()
    assert set(read_table("horizons").method) == {"forest", "bagging", "boosting", "logit"}
    buy_and_hold = read_table("portfolios").query("book == 'buy and hold' and figure == 'volatility'")
    assert buy_and_hold.causal.tolist() == pytest.approx(buy_and_hold.protocol.tolist(), rel=0.02)


def test_nepo_reports_every_model_and_book(reproduce, monkeypatch):
    monkeypatch.setattr(nepo, "SMALL_SIZE", nepo.StudySize(2, 100))
    monkeypatch.setattr(nepo, "STEPS", 4096)
    monkeypatch.setattr(nepo, "_HYPERPARAMETERS", [(22, 0.1)])
    monkeypatch.setattr(nepo, "_SAMPLE_FRACTIONS", [0.9])
    read_table = reproduce("nepo", ["SPY", "ZW=F", "CL=F", "GC=F", "BTC-USD", "FTGC", "GBTC"], "2017-06-01")
    errors = read_table("forecasts").query("figure == 'rmse'").set_index("model")
    assert len(errors) == 5 * 7 and errors.causal.notna().all()
    assert errors.causal["linear"].tolist() == pytest.approx(errors.causal["no change"].tolist(), rel=0.3)
    assert read_table("quarters").groupby("book").quarter.nunique().tolist() == [3] * 6
    assert read_table("portfolios")[["protocol", "causal"]].notna().all(axis=None)


def test_art_drl_look_ahead_score_inflates_sharpe(reproduce, monkeypatch):
    monkeypatch.setattr(art_drl, "SMALL_STEPS", 4096)
    monkeypatch.setattr(art_drl, "_SCENARIOS", {"90/10": art_drl._Scenario(0.75, {}, {})})
    read_table = reproduce("art-drl", ["BZ=F", "RB=F", "HO=F"], "2021-06-01", "2024-02-29")
    sharpe = read_table("sharpe").set_index("agent")
    assert len(sharpe) == 4 + 4 + 5 + 1
    assert sharpe.protocol["pnl, traded day included"] > sharpe.protocol["pnl"] + 2


def test_mamr_wealth_matches_across_file_formats(reproduce, monkeypatch, tmp_path):
    monkeypatch.setattr(mamr, "DATA_SETS", ("djia", "nyse_o"))
    relatives = np.exp(np.random.default_rng(0).normal(0, 0.02, (80, 3)))
    pd.DataFrame(relatives, columns=list("abc")).to_csv(tmp_path / "djia.csv", index=False)
    scipy.io.savemat(tmp_path / "nyse-o.mat", {"data": relatives})
    read_table = reproduce("mamr", [])
    wealth = read_table("wealth").set_index("strategy")
    assert wealth.djia["market"] == pytest.approx(relatives.prod(axis=0).mean(), rel=1e-5)
    assert wealth.djia.drop(["mamr a", "mamr b"]).tolist() == pytest.approx(
        wealth.nyse_o.drop(["mamr a", "mamr b"]).tolist()
    )
    assert (read_table("costs").groupby("strategy").djia.diff().dropna() < 0).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n100,50\n101,51\n102,49\n", "close / previous close"),
        ("a,b\n1,1\n1,\n1,1\n", "close / previous close"),
        ("a;b\n1;1\n1;inf\n1;1\n", "close / previous close"),
        ("1.01,0.99\n1,1\n1,1\n1,1\n", "header of asset names"),
        ("date,a\n2020-01-01,1\n", "not a table of price relatives"),
        ("", "not a table of price relatives"),
    ],
)
def test_invalid_relatives_file_rejected(cli, tmp_path, text, message):
    (tmp_path / "nyse_o.csv").write_text(text)
    exit_code, _, stderr = cli("reproduce", "mamr", "--data", tmp_path)
    assert exit_code == 2 and message in stderr and "nyse_o.csv" in stderr


def test_missing_file_error_lists_candidate_names(cli, tmp_path):
    exit_code, _, stderr = cli("reproduce", "art-drl", "--data", tmp_path)
    assert exit_code == 2 and "BZ.csv or B.csv or BZ=F.csv" in stderr


@pytest.mark.parametrize("path", sorted(PRESETS_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_preset_resolves_to_strategies(path):
    assert ResolvedConfig.from_config(load_config(path)).strategies


def test_only_whole_series_decomposition_predicts_random_walk():
    bars, params = to_bars(generate_bars(3, "2015-01-01", "2019-12-31")), models.BiLSTMSettings(epochs=40)
    actual_up = bars["index"][1005:] > bars["index"][1000:-5]
    whole_series, trailing = (
        Forecaster("vmd-bilstm", params, bars, 1000, 999, modes)()[1000:-5] > 0
        for modes in (None, compute_trailing_modes(bars["index"], params))
    )
    assert (whole_series == actual_up).mean() > 0.7 and (trailing == actual_up).mean() < 0.62


@pytest.mark.parametrize("model", ["vmd-bilstm", "svr", "forecast signal"])
def test_causal_forecast_ignores_later_prices(model):
    params = models.BiLSTMSettings(window=32, modes=3, epochs=3)
    prices = generate_bars(0, "2015-01-01", "2016-12-31", drift=lambda rows: 0.01 * np.sin(rows / 5))
    changed = prices.mul(np.where(np.arange(len(prices)) > 450, 3, 1), axis=0)
    original_forecasts, changed_forecasts = (
        Forecaster(model, params, bars, 400, 30, compute_trailing_modes(bars["index"], params))()
        for bars in map(to_bars, (prices, changed))
    )
    assert original_forecasts[400:451].any() and original_forecasts[400:451].tolist() == pytest.approx(
        changed_forecasts[400:451].tolist()
    )


@pytest.mark.parametrize("fund", ["GLD", "SLV"])
def test_shuffled_forest_reaches_published_accuracy(fund, data):
    config = build_paper_config("trees", Study(data))
    sample = Span(to_day("2006-05-01"), to_day("2021-01-29"))
    model = Forest(models.ForestSettings(**config["signals"]["forest"] | {"trees": 50}))
    samples = model.build_samples(
        load_market_data(config, sample.last, Study()).bars[fund].select_span(sample)
    )
    assert (
        compute_classification_metrics(
            *trees.fit_and_predict(model, samples, *trees.split_shuffled(len(samples[1])))
        )["accuracy"]
        > 0.85
    )


def test_whole_series_decomposition_reaches_published_gold_accuracy(data):
    sample, config = Span(to_day("2013-01-02"), to_day("2020-02-21")), build_paper_config("nepo", Study(data))
    config["instruments"] = {"GOLD": config["instruments"]["GOLD"]}
    bars = load_market_data(config, sample.last, Study()).bars["GOLD"].select_span(sample)
    test_start_row = int(0.8 * len(bars))
    predicted_up = (
        Forecaster("vmd-bilstm", models.BiLSTMSettings(epochs=50), bars, test_start_row, 999, None)()[
            test_start_row:-5
        ]
        > 0
    )
    assert (
        predicted_up == (bars["index"][test_start_row + 5 :] > bars["index"][test_start_row:-5])
    ).mean() > 0.8


def test_classification_metrics_match_confusion_matrix():
    predicted_up, actual_up = (
        np.repeat(cells, [20, 5, 10, 15]).astype(bool) for cells in ([1, 1, 0, 0], [1, 0, 1, 0])
    )
    assert compute_classification_metrics(predicted_up, actual_up) == pytest.approx(
        {"accuracy": 0.7, "kappa": 0.4, "ppv": 0.8, "npv": 0.6}
    )
    assert compute_accuracy_interval(predicted_up, actual_up, 5) == pytest.approx(
        {"low": 0.3968, "high": 0.8922, "base_rate": 0.6}, abs=1e-4
    )


def test_return_metrics_match_worked_example():
    metrics = compute_return_metrics(np.array([0.1, -0.2, 0.05, 0.15]))
    assert (metrics["drawdown"], metrics["omega"]) == pytest.approx((0.2, 1.5))
    assert metrics["sortino"] == pytest.approx(0.025 / 0.1 * 252**0.5)


def test_costs_apply_to_trades_from_drifted_weights():
    returns = compute_net_returns(np.full((2, 2), 0.5), np.array([[1.5, 0.5], [1.0, 1.2]]), 0.01)
    assert returns.tolist() == pytest.approx([-0.01, 1.1 * (1 - 0.005) - 1])
