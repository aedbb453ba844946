"""Walk-forward fitting, prediction and caching through the in-process bus."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch

import paperdesk
from paperdesk.bus.local import JobExecutor
from paperdesk.bus.models import create_model, get_lookback_bars
from paperdesk.cache import Cache
from paperdesk.config.models import SignalSettings
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import PaperdeskError
from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import Span
from paperdesk.portfolio.agents.features import WINDOW_BARS, compute_features
from paperdesk.portfolio.agents.spec import Group
from paperdesk.serialization import encode_message
from paperdesk.signals.forest import Forest
from paperdesk.signals.model import ModelRuntime
from paperdesk.signals.registry import MODEL_BY_SIGNAL
from tests.helpers import (
    SMALL_SIGNALS,
    generate_bars,
    read_exports,
    read_table,
    run_cycle,
    select_rows,
    to_bars,
    write_instrument,
)


@pytest.fixture
def config(tmp_path, empty_cache):
    empty_cache()
    (tmp_path / "s.py").write_text(
        "from paperdesk import Strategy\nclass S(Strategy):\n"
        "    signals = ['up_probability']\n    def decide(self, view): pass\n"
    )
    prices = write_instrument(tmp_path, "A", generate_bars(0, "2016-01-01", "2020-02-01"))
    books = {"b": {"strategy": f"{tmp_path}/s.py:S"}}
    return {"start": "2019-12-01", "instruments": {"A": prices}, "books": books, "signals": SMALL_SIGNALS}


@pytest.fixture(autouse=True)
def in_process_fits(monkeypatch):
    with ThreadPoolExecutor(1) as thread:
        pool = SimpleNamespace(submit=thread.submit, shutdown=lambda kill_workers: None)
        monkeypatch.setattr("paperdesk.bus.local.create_process_pool", lambda *_: pool)
        yield


def test_only_declared_signals_computed_and_neutral_before_first_fit(config):
    signals = paperdesk.replay(config).signals.set_index("date")
    assert signals.forecast.isna().all()
    assert set(signals.up_probability[:"2017"]) == {0.5}
    assert signals.up_probability["2018":].nunique() > 10


def test_failed_fit_is_stored_and_previous_weights_stay_in_use(config, tmp_path, monkeypatch):
    fit = Forest.fit
    with monkeypatch.context() as patch:
        patch.setattr(
            Forest,
            "fit",
            lambda self, histories, *rest: fit(self, histories, *rest) if len(histories[0]) < 1000 else 1 / 0,
        )
        result = paperdesk.replay(config, state=tmp_path / "state")
    assert select_rows(result.alerts, "date", "kind") == [("2020-01-01", "no-fit")]
    assert 0.5 not in set(result.signals.query("date >= '2020'").up_probability)
    assert verify_ledger(tmp_path / "state").startswith("verified")
    assert paperdesk.replay(config).alerts.empty


def test_failing_instrument_does_not_affect_rest_of_batch(config, tmp_path, monkeypatch):
    config["instruments"]["B"] = write_instrument(
        tmp_path, "B", generate_bars(1, "2016-01-01", "2020-02-01") * 1000
    )
    expected, compute_features = paperdesk.replay(config).signals, Forest.compute_features
    monkeypatch.setattr(
        Forest,
        "compute_features",
        lambda self, bars: compute_features(self, bars) if bars["index"][0] < 1000 else 1 / 0,
    )
    # The cache has the fits, but not the signals of a span that ends on this day.
    run_cycle(config, tmp_path / "live", until="2020-01-20")
    values_by_instrument = (
        read_table(tmp_path / "live", "signals").query("date >= '2020'").groupby("instrument").up_probability
    )
    expected_values = expected.query("instrument == 'A' and '2020' <= date <= '2020-01-20'").up_probability
    assert values_by_instrument.get_group("A").tolist() == expected_values.tolist()
    assert set(values_by_instrument.get_group("B")) == {0.5}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("bilstm", SMALL_SIGNALS["bilstm"]), ("bilstm", {"window": 100, "modes": 3}), ("forest", {})],
)
def test_signal_ignores_bars_before_lookback(name, settings):
    params = SignalSettings.model_validate({name: settings}).model_dump()[name]
    model, lookback = create_model(name, json.dumps(params)), get_lookback_bars(name, json.dumps(params))
    bars = to_bars(generate_bars(0, "2012-01-01", "2018-12-31", drift=lambda rows: 0.005 * np.sin(rows / 10)))
    weights, span = model.fit([bars.take_rows(slice(700))], 0, ModelRuntime()), Span(*bars.days[[-50, -1]])
    full_output, recent = model.predict(
        weights, [bars, bars.take_rows(slice(-50 - lookback, None))], span, ModelRuntime()
    )
    assert len(set(*full_output.columns.values())) > 20 and encode_message(full_output) == encode_message(
        recent
    )


@pytest.mark.parametrize("group", get_args(Group))
def test_agent_features_ignore_bars_before_lookback(group):
    lookback = get_lookback_bars("ppo", json.dumps({"features": [group]}))
    bars = to_bars(generate_bars(0, "2008-01-01", "2018-12-31"))
    bars = bars.assign_columns(dict.fromkeys(MODEL_BY_SIGNAL, np.full(len(bars), 0.1)))
    recent = bars.take_rows(slice(-lookback if lookback else 0, None))
    np.testing.assert_allclose(
        *(compute_features(history, [group])[-WINDOW_BARS:] for history in (bars, recent)), 0, 1e-9
    )


def test_cache_computes_missing_arrays_in_one_batch(tmp_path):
    batch_sizes = []

    def double_arrays(arrays):
        batch_sizes.append(len(arrays))
        return [2 * array for array in arrays]

    first, second, third = np.arange(6.0).reshape(3, 2)
    Cache(tmp_path).memoize_arrays("doubled", [second], double_arrays)
    outputs = Cache(tmp_path).memoize_arrays("doubled", [first, second, third, first], double_arrays)
    assert np.ravel(outputs).tolist() == [0, 2, 4, 6, 8, 10, 0, 2] and batch_sizes == [1, 2]


@pytest.mark.parametrize("start", ["2019-01-03", "2019-12-30"])
def test_second_replay_runs_no_model_when_start_is_near_refit_day(config, start, monkeypatch):
    expected = paperdesk.replay(config, start=start).signals
    monkeypatch.setattr(JobExecutor, "submit_job", None)
    assert paperdesk.replay(config, start=start).signals.equals(expected)


def test_corrupt_cache_entries_are_recomputed(config, tmp_path):
    paperdesk.replay(config, state=tmp_path / "first")
    entries = list(Path(os.environ["PAPERDESK_CACHE"]).glob("*/*"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-3] + b"bad")
    paperdesk.replay(config, state=tmp_path / "second")
    assert read_exports(tmp_path / "first") == read_exports(tmp_path / "second")


@pytest.mark.parametrize(
    "error",
    [
        OSError(28, "No space left on device"),
        MemoryError(),
        torch.OutOfMemoryError(),
        torch.AcceleratorError("unspecified launch failure"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_host_error_is_retried_and_not_stored_as_failed_fit(config, tmp_path, monkeypatch, error):
    fit, errors = Forest.fit, [error]

    def fail_first_fit(*arguments):
        if errors:
            raise errors.pop()
        return fit(*arguments)

    monkeypatch.setattr(Forest, "fit", fail_first_fit)
    config["start"] = "2021-01-04"
    config["instruments"]["A"] = write_instrument(tmp_path, "A", generate_bars(0, "2016-01-01", "2021-01-08"))
    with suppress(PaperdeskError):
        run_cycle(config, tmp_path / "state")
    run_cycle(config, tmp_path / "state")
    with Ledger.open_readonly(tmp_path / "state") as ledger:
        assert not errors and ledger.fetch_all("SELECT failure FROM fits") == [(None,)] * 4
