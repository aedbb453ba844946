"""Model outputs do not depend on the device. The GPU code paths also run on the CPU."""

import numpy as np
import pytest
import torch

from benchmarks.synthetic import generate_cyclic_bars
from paperdesk.config.models import BiLSTMSettings, ForestSettings
from paperdesk.market.calendar import Span, to_day
from paperdesk.portfolio.agents.models import BookAgent, SlotAgent
from paperdesk.portfolio.agents.spec import BookSpec, SlotSpec
from paperdesk.serialization import encode_message
from paperdesk.signals import forest_inference, modes, vmd
from paperdesk.signals.bilstm import BiLSTM
from paperdesk.signals.forest import Forest
from paperdesk.signals.model import ModelRuntime, dump_weights

REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, REQUIRES_GPU])
SPAN = Span(to_day("2018-09-01"), to_day("2018-12-31"))
SMALL_BILSTM = BiLSTM(BiLSTMSettings(window=64, modes=4))

COMMON_FIELDS = {
    "steps": 4096,
    "train_bars": 2520,
    "fill": "next",
    "at_close": [],
    "trade_costs": [3e-4, 3e-4],
    "borrow_rates": [1.5e-4, 1.5e-4],
}
SLOT_FIELDS = COMMON_FIELDS | {
    "features": ["indicators", "volatility"],
    "discount": 0.5,
    "levels": 5,
    "short": False,
    "floor": 0.5,
    "shared": True,
    "reward": "deviations",
    "horizon": 20,
    "turnover_penalty": 2,
}
BOOK_FIELDS = COMMON_FIELDS | {"features": ["paper"], "discount": 0.99, "reward": "calmar", "period": 1}
AGENTS = {
    **{name: SlotAgent(SlotSpec(algorithm=name, **SLOT_FIELDS)) for name in ("dqn", "ppo", "a2c", "ddpg")},
    "book": BookAgent(BookSpec(algorithm="ppo", alpha=0.13, beta=0.0089, **BOOK_FIELDS)),
}


@pytest.fixture(scope="module")
def histories():
    """Three years of two instruments with different calendars."""
    return [generate_cyclic_bars(0, 782, "2018-12-31"), generate_cyclic_bars(1, 1096, "2018-12-31", "D")]


def force_gpu_code_paths(monkeypatch):
    monkeypatch.setattr(modes, "_should_use_gpu", lambda device, window_count: True)
    monkeypatch.setattr(forest_inference, "_should_use_tensors", lambda device: True)
    monkeypatch.setattr(vmd, "_decompose_spectra", None)
    monkeypatch.setattr(forest_inference, "_traverse_on_cpu", None)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_batched_vmd_matches_sequential_vmd(device, monkeypatch):
    windows = np.random.default_rng(0).normal(size=(12, 256)).cumsum(axis=1)
    # Window 3 converges immediately and window 4 reaches the iteration limit. There are two batches.
    windows[3] = 0
    windows[4] *= 1e9
    monkeypatch.setattr(modes, "_MAX_BATCH_COEFFICIENTS", 8 * 11 * 256)
    # A tensor created without an explicit device is allocated on `meta`, which fails the test.
    with torch.device("meta"):
        actual = modes.decompose_on_device(windows, 11, 14, torch.device(device))
    scale = np.maximum(np.ptp(windows, axis=1), 1)[:, None, None]
    np.testing.assert_allclose(actual / scale, vmd.decompose_windows(windows, 11, 14) / scale, 0, 1e-11)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    "model",
    [SMALL_BILSTM, Forest(ForestSettings(trees=20)), Forest(ForestSettings(method="boosting", trees=20))],
    ids=["bilstm", "forest", "boosting"],
)
def test_signals_match_cpu(model, device, histories, monkeypatch):
    fits = [model.fit([bars], 0, ModelRuntime()) for bars in histories]
    expected = model.predict_each(fits, histories, SPAN, ModelRuntime())
    assert all(len(set(*output.columns.values())) > 20 for output in expected)
    force_gpu_code_paths(monkeypatch)
    actual = model.predict_each(fits, histories, SPAN, ModelRuntime(device))
    assert encode_message(actual) == encode_message(expected)


@pytest.mark.parametrize("device", [CUDA])
def test_bilstm_fit_on_gpu_is_deterministic_and_close_to_cpu_fit(device, histories, monkeypatch):
    def predict_returns(weights):
        return SMALL_BILSTM.predict(weights, histories[:1], SPAN, ModelRuntime())[0]["forecast"]

    cpu_weights = SMALL_BILSTM.fit(histories[:1], 0, ModelRuntime())
    with monkeypatch.context() as patch:
        force_gpu_code_paths(patch)
        gpu_weights, repeated_weights = (
            SMALL_BILSTM.fit(histories[:1], 0, ModelRuntime(device)) for _ in range(2)
        )
    assert dump_weights(gpu_weights) == dump_weights(repeated_weights)
    assert np.corrcoef(predict_returns(gpu_weights), predict_returns(cpu_weights))[0, 1] > 0.9


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
def test_agent_policy_matches_cpu(agent, device, histories):
    weights = agent.fit(histories, 0, ModelRuntime())
    actual = agent.predict(weights, histories, SPAN, ModelRuntime(device))
    assert encode_message(actual) == encode_message(agent.predict(weights, histories, SPAN, ModelRuntime()))
