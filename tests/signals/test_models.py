import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier

from paperdesk.config import models
from paperdesk.errors import InputError
from paperdesk.market.calendar import MIN_DAY, Span
from paperdesk.serialization import encode_message
from paperdesk.signals import forest, indicators
from paperdesk.signals.bilstm import BiLSTM
from paperdesk.signals.forest_inference import predict_up_probability
from paperdesk.signals.model import InsufficientHistoryError, ModelRuntime, dump_weights, load_weights
from paperdesk.signals.registry import compute_forecast_error
from paperdesk.signals.tensors import select_device
from paperdesk.signals.volatility import detect_high_volatility
from tests.helpers import generate_bars, to_bars

MODELS = [BiLSTM(models.BiLSTMSettings(window=64, modes=4)), forest.Forest(models.ForestSettings(trees=20))]


@pytest.fixture(scope="module")
def bars():
    return to_bars(generate_bars(0, "2015-01-01", "2018-12-31", drift=lambda rows: 0.005 * np.sin(rows / 10)))


def test_exported_forest_matches_scikit_learn():
    generator = np.random.default_rng(0)
    features = generator.normal(size=(600, 13))
    classifier = RandomForestClassifier(30, min_samples_leaf=3, random_state=0)
    classifier.fit(features[:400], features[:400, 0] + generator.normal(size=400) > 0)
    weights = load_weights(dump_weights(forest.export_classifier(classifier)))
    # For a value equal to a threshold, float32 rounding determines the branch.
    features[400:450] = weights["threshold"][weights["roots"][0]]
    actual = predict_up_probability(weights, features[400:], torch.device("cpu"))
    np.testing.assert_allclose(actual, classifier.predict_proba(features[400:])[:, 1], atol=1e-7)


@pytest.mark.parametrize("label", [False, True])
def test_single_class_forest_predicts_that_class(label):
    classifier = RandomForestClassifier(3).fit(np.eye(4), [label] * 4)
    assert (
        predict_up_probability(forest.export_classifier(classifier), np.eye(4), torch.device("cpu")).tolist()
        == [label] * 4
    )


@pytest.mark.parametrize("model", MODELS)
def test_single_day_prediction_matches_batch(model, bars):
    weights = model.fit([bars.take_rows(slice(800))], 0, ModelRuntime())
    (batch,) = model.predict(weights, [bars], Span(bars.days[800], bars.days[-1]), ModelRuntime())
    (signal,) = batch.columns
    assert len(set(batch[signal])) > 20
    for row in range(0, len(batch), 12):
        day = batch.days[row]
        (separate,) = model.predict(
            weights, [bars.select_span(Span(MIN_DAY, day))], Span(day, day), ModelRuntime()
        )
        assert separate[signal].tolist() == [batch[signal][row]]


@pytest.mark.parametrize("model", MODELS)
def test_single_instrument_prediction_matches_batch(model, bars):
    histories = [bars, to_bars(generate_bars(1, "2016-01-01", "2018-11-30", weekends=True, drift=0.004))]
    fits, span = (
        [model.fit([history], 0, ModelRuntime()) for history in histories],
        Span(*bars.days[[-100, -1]]),
    )
    batched = model.predict_each(fits, histories, span, ModelRuntime())
    separate = [
        model.predict(fit, [history], span, ModelRuntime())[0]
        for fit, history in zip(fits, histories, strict=True)
    ]
    assert encode_message(batched) == encode_message(separate)
    assert encode_message(batched) != encode_message(
        model.predict_each(fits[::-1], histories, span, ModelRuntime())
    )


@pytest.mark.parametrize("name", ["roots", "children", "feature", "threshold"])
@pytest.mark.parametrize("offset", [-(10**6), 10**6])
def test_invalid_trees_are_rejected(name, offset):
    weights = forest.export_classifier(
        RandomForestClassifier(3, random_state=0).fit(np.eye(4), [True, False] * 2)
    )
    weights[name] = weights[name][:1] if name == "threshold" else weights[name] + offset
    with pytest.raises(ValueError, match="damaged"):
        predict_up_probability(weights, np.eye(4), torch.device("cpu"))


@pytest.mark.parametrize("model", MODELS)
def test_fit_is_determined_by_seed(model, bars):
    original, repeated, other = (dump_weights(model.fit([bars], seed, ModelRuntime())) for seed in (1, 1, 2))
    assert original == repeated != other


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("count", [0, 250])
def test_short_history_raises_insufficient_history(model, bars, count):
    with pytest.raises(InsufficientHistoryError):
        model.fit([bars.take_rows(slice(count))], 0, ModelRuntime())


@pytest.mark.parametrize("model", MODELS)
def test_constant_price_gives_zero_signals(model):
    constant_prices = generate_bars(0, "2015-01-01", "2017-12-31", volatility=0)
    constant_prices[["open", "high", "low", "volume"]] = np.nan
    bars = to_bars(constant_prices)
    (output,) = model.predict(
        model.fit([bars], 0, ModelRuntime()), [bars], Span(*bars.days[[-9, -1]]), ModelRuntime()
    )
    assert [values.tolist() for values in output.columns.values()] == [[0.0] * 9]


def test_indicators_follow_ttr_conventions(bars):
    actual, close = indicators.compute_indicators(bars), bars["index"]
    assert len(actual) == indicators.compute_scale_free_indicators(bars).shape[1] == 13
    assert np.isfinite([values[indicators.INDICATOR_WARM_UP_BARS :] for values in actual.values()]).all()
    low, high = bars["low"][-14:].min(), bars["high"][-14:].max()
    assert actual["fast_k"][-1] == pytest.approx((close[-1] - low) / (high - low))
    assert actual["slow_d"][-1] == pytest.approx(
        np.convolve(actual["fast_k"][-5:], [1, 2, 3, 2, 1], "valid")[0] / 9
    )
    assert actual["roc"][-1] == pytest.approx(np.log(close[-1] / close[-2]))
    assert actual["ma200"][-1] == pytest.approx(close[-200:].mean())


def test_split_does_not_change_indicators():
    unsplit = generate_bars(0, "2015-01-01", "2016-12-31").astype(float)
    split = unsplit.assign(split=np.where(unsplit.index == "2016-06-01", 4.0, 1.0))
    split.loc["2016-06-01":, ["open", "high", "low", "close", "volume"]] *= [0.25, 0.25, 0.25, 0.25, 4]
    np.testing.assert_allclose(
        indicators.compute_scale_free_indicators(to_bars(split)),
        indicators.compute_scale_free_indicators(to_bars(unsplit)),
    )


def test_forecast_error_includes_only_completed_horizons():
    index, forecast = np.array([100, 100, 110, 90.0]), np.array([0.07, -0.06, 9, 9])
    assert compute_forecast_error(forecast, index, 2).tolist() == [0, 0, 0.03, round(np.sqrt(0.00125), 6)]


def test_high_volatility_threshold_is_expanding_mean_plus_std():
    prices = generate_bars(0, "2015-01-01", "2018-12-31")["close"]
    rolling = np.log(prices).diff().rolling(20).std(ddof=0)
    baseline = rolling.shift().expanding(120)
    expected = rolling > baseline.mean() + baseline.std(ddof=0)
    assert 0 < expected.mean() < 0.3
    assert detect_high_volatility(to_bars(prices.to_frame()), 20).tolist() == expected.tolist()


def test_volatility_under_five_percent_is_never_high():
    prices = generate_bars(0, "2015-01-01", "2018-12-31")[["close"]]
    yearly_volatility = np.log(prices["close"]).diff().rolling(20).std().max() * np.sqrt(261)
    treasury_bill_prices = prices ** (0.045 / yearly_volatility)
    assert not detect_high_volatility(to_bars(treasury_bill_prices), 20).any()


def test_missing_device_is_rejected():
    assert select_device("auto").type == ("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(InputError, match="no such CUDA device"):
        select_device("cuda:99")


@pytest.mark.parametrize("method", ["bagging", "boosting", "logit"])
@pytest.mark.parametrize("inputs", ["scale-free", "raw"])
def test_exported_classifier_matches_scikit_learn(method, inputs, bars):
    model = forest.Forest(models.ForestSettings(method=method, indicators=inputs, trees=10, min_leaf=5))
    features, labels = model.build_samples(bars)
    classifier = model.create_classifier(0).fit(features[:500], labels[:500])
    weights = load_weights(dump_weights(forest.export_classifier(classifier)))
    actual = predict_up_probability(weights, features[500:], torch.device("cpu"))
    np.testing.assert_allclose(actual, classifier.predict_proba(features[500:])[:, 1], atol=1e-6)
