"""Online strategies: hand-calculated single steps, and final wealth against reference values."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paperdesk
from paperdesk.portfolio.strategies.online import ExponentialGradient, Universal
from paperdesk.portfolio.strategies.online_kernels import project_onto_simplex
from paperdesk.portfolio.strategies.reversion import Anticor, Mamr, Olmar, Pamr
from paperdesk.research.papers.mamr import DATA_SETS, STRATEGIES, compute_online_weights, read_relatives
from tests.helpers import generate_bars, write_instrument

ONLINE_STRATEGIES = [
    Pamr(),
    Olmar(),
    Mamr(),
    Mamr(window=9, mix=True),
    Anticor(window=5),
    ExponentialGradient(),
    Universal(),
]

# From an independent implementation of the OLPS toolbox's conventions, on its data, in the order of `SETS`.
REFERENCE_WEALTH = {
    "market": (14.497, 18.057, 1.6129, 1.3416, 0.9064, 0.7644),
    "best stock": (54.140, 83.507, 6.2792, 3.7792, 1.5040, 1.1884),
    "bcrp": (250.60, 120.32, 6.7800, 4.0686, 1.5057, 1.2399),
    "crp": (27.075, 31.552, 1.5952, 1.6487, 0.9268, 0.8127),
    "up": (27.06, 31.0, 1.595, 1.635, 0.927, 0.811),
    "eg": (27.095, 31.000, 1.5935, 1.6333, 0.9260, 0.8100),
    "anticor": (2.409e8, 6.215e6, 39.36, 5.894, 3.221, 2.285),
    "pamr": (5.138e15, 1.253e6, 264.86, 5.095, 15.232, 0.6800),
    "olmar": (7.215e16, 4.137e8, 58.51, 15.94, 14.94, 2.537),
}


@pytest.mark.parametrize("strategy", REFERENCE_WEALTH)
def test_final_wealth_matches_reference_values(strategy, data):
    for name, expected in zip(DATA_SETS, REFERENCE_WEALTH[strategy], strict=True):
        # UP uses sampling. Anticor compares sums that tie in NYSE(N), where noise of 1e-15 moves it by 5%.
        tolerance = 0.03 if strategy == "up" else 0.06 if (strategy, name) == ("anticor", "nyse_n") else 0.001
        relatives = read_relatives(data, name)
        assert (STRATEGIES[strategy](relatives) * relatives).sum(axis=1).prod() == pytest.approx(
            expected, tolerance
        )


def replay_final_wealth(directory, relatives, strategy, params):
    days = pd.bdate_range("2001-01-15", periods=len(relatives) + 1, name="date")
    prices = 100 * np.vstack([np.ones(relatives.shape[1]), relatives]).cumprod(axis=0)
    instruments = {
        # The `split` column states that there is no split, so a crash is not ambiguous.
        f"A{index}": write_instrument(
            directory, f"A{index}", pd.DataFrame({"close": closes, "split": 1}, days), lot=0
        )
        for index, closes in enumerate(prices.T)
    }
    frictionless = {"fill": "close", "fee_bps": 0, "slippage_bps": 0, "cash": 1e9, "risk": {"enabled": False}}
    config = {
        "instruments": instruments,
        "books": {"b": {"strategy": strategy, "params": params, **frictionless}},
    }
    return paperdesk.replay(config, start=days[0].date()).equity.equity.iloc[-1] / 1e9


def test_olmar_replay_on_djia_matches_batch_wealth(data, tmp_path):
    relatives = read_relatives(data, "djia")
    wealth = replay_final_wealth(tmp_path, relatives, "olmar", {})
    print(f"OLMAR on DJIA in a replay: {wealth:.6f}")
    assert wealth == pytest.approx(
        (compute_online_weights(Olmar(), relatives) * relatives).sum(axis=1).prod(), 1e-5
    )


@pytest.mark.parametrize("strategy", ONLINE_STRATEGIES, ids=repr)
def test_daily_replay_matches_batch_wealth(strategy, tmp_path):
    relatives = np.exp(np.random.default_rng(0).normal(0, 0.02, (40, 4)))
    name = {ExponentialGradient: "eg", Universal: "up"}.get(type(strategy), type(strategy).__name__.lower())
    expected = (compute_online_weights(strategy, relatives) * relatives).sum(axis=1).prod()
    assert replay_final_wealth(tmp_path, relatives, name, strategy.model_dump()) == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.parametrize("strategy", ONLINE_STRATEGIES, ids=repr)
@pytest.mark.parametrize("count", [1, 3])
def test_constant_prices_give_equal_weights(strategy, count):
    np.testing.assert_allclose(compute_online_weights(strategy, np.ones((30, count))), 1 / count, atol=0.01)


@given(st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=9))
def test_simplex_projection_is_nearest_portfolio(point):
    projection = project_onto_simplex(point := np.array(point))
    assert projection.min() >= 0 and projection.sum() == pytest.approx(1)
    # At the nearest point, no corner of the simplex lies in the direction of the original.
    assert ((np.eye(len(point)) - projection) @ (point - projection)).max() < 1e-6


@pytest.mark.parametrize(
    ("expected", "loss", "target"),
    [
        ((0.7, 1.2), "a", 0),
        ((0.7, 1.2), "b", 0.1),
        ((0.8, 1.22), "a", 0.02),
        ((0.8, 1.3), "b", 0.1),
        ((0.8, 1.5), "b", 0.15),
        ((0.5, 1.2), "b", -0.15),
    ],
)
def test_mamr_moves_predicted_return_to_interval_target(expected, loss, target):
    strategy = Mamr(epsilon=1, c1=10, c2=50, loss=loss)
    assert strategy.update_weights({}, np.array([(1, 1), expected]))[-1] @ expected - 1 == pytest.approx(
        target
    )


def test_mix_wealth_is_mean_of_window_wealths():
    relatives = np.exp(np.random.default_rng(1).normal(0, 0.02, (700, 5)))
    mix, *window_wealths = (
        (compute_online_weights(strategy, relatives) * relatives).sum(axis=1).prod()
        for strategy in (Mamr(window=6, mix=True), *(Mamr(window=window) for window in range(3, 7)))
    )
    assert mix == pytest.approx(np.mean(window_wealths))


def test_strategy_resets_when_instrument_is_listed(tmp_path):
    starts = {"A": "2020-01-01", "B": "2020-01-01", "C": "2020-02-03"}
    instruments = {
        name: write_instrument(tmp_path, name, generate_bars(ord(name), day, "2020-03-01"))
        for name, day in starts.items()
    }
    result = paperdesk.replay(
        {"instruments": instruments, "books": {"b": {"strategy": "pamr"}}}, start="2020-01-01"
    )
    weights = result.targets.pivot(index="date", columns="instrument", values="weight")
    assert weights.loc["2020-02-03"].tolist() == [0.333333] * 3
    assert weights.C[:"2020-02-02"].max() == 0 and weights.C.max() == 1


@pytest.mark.parametrize("params", [{"c1": 100}, {"mix": True, "window": 2}, {"loss": "c"}])
def test_invalid_parameters_are_rejected(params):
    config = {"instruments": {"A": {"kind": "equity", "source": "file:A.csv"}}}
    with pytest.raises(paperdesk.PaperdeskError, match=r"books.b.params: (c1|window|loss)"):
        paperdesk.replay(config | {"books": {"b": {"strategy": "mamr", "params": params}}})


def test_kernels_import_without_numba_cache_directory():
    code = "import paperdesk.portfolio.strategies.online_kernels, paperdesk.signals.forest_inference"
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
