"""Sadorsky (2021): the direction of gold and silver, under three ways of splitting the days."""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.inspection import permutation_importance

from paperdesk.analytics.returns import compute_returns
from paperdesk.config import models
from paperdesk.engine.api import replay
from paperdesk.market.bars import Bars, Floats, Mask
from paperdesk.market.calendar import Days, Span, to_date, to_day
from paperdesk.market.costs import Costs, compute_accrual
from paperdesk.market.data import MarketData
from paperdesk.portfolio.strategies.baselines import BuyAndHold, Trees
from paperdesk.portfolio.view import TradingParameters
from paperdesk.research.papers.output import Cells, Chart, Findings, Table, build_comparison_table
from paperdesk.research.papers.study import Study, build_paper_config, load_market_data
from paperdesk.research.papers.trial import (
    Trial,
    compute_accuracy_interval,
    compute_classification_metrics,
    compute_return_metrics,
    to_date_index,
)
from paperdesk.signals.forest import Forest
from paperdesk.signals.indicators import INDICATOR_WARM_UP_BARS, compute_indicators

type Predictions = tuple[Mask, Mask]
"""Per sample: whether the model predicted a rise, and whether the price rose."""

_SAMPLE = Span(to_day("2006-05-01"), to_day("2021-01-29"))
_METHODS = ("forest", "bagging", "boosting", "logit")
_HORIZONS = range(1, 21)
_TRAIN_FRACTION = 0.8
_HOLDING_DAYS = Trees.rebalance_every

# The paper's Table 3: accuracy, kappa and both predictive values, shuffled and then walking forward.
_PUBLISHED = {
    ("GLD", 10): ((0.8698, 0.7353, 0.8805, 0.8621), (0.8061, 0.6085, 0.7803, 0.8276)),
    ("SLV", 10): ((0.8455, 0.6898, 0.8379, 0.8522), (0.7959, 0.5904, 0.7768, 0.8132)),
    ("GLD", 20): ((0.8906, 0.7791, 0.8871, 0.8935), (0.8609, 0.7211, 0.8434, 0.8771)),
    ("SLV", 20): ((0.9036, 0.8072, 0.8864, 0.9213), (0.8522, 0.7043, 0.8488, 0.8555)),
}
# The paper's Table 2, the mean decrease in Gini, in the order of `compute_indicators`.
_PUBLISHED_GINI = {
    "GLD": (83.9, 72.1, 73.6, 79.6, 112.8, 101.0, 109.6, 89.9, 128.1, 151.6, 160.1, 91.7, 132.0),
    "SLV": (80.8, 73.6, 72.9, 80.7, 114.9, 113.2, 113.5, 93.0, 127.7, 150.6, 151.8, 81.0, 143.7),
}
_METRICS = ("return", "volatility", "sharpe", "omega")
_PUBLISHED_BOOKS = {
    ("GLD", "switching"): (0.1856, 0.0953, 1.84, 1.67),
    ("GLD", "buy and hold"): (0.1251, 0.1452, 0.79, 1.17),
    ("SLV", "switching"): (0.3531, 0.2001, 1.70, 1.66),
    ("SLV", "buy and hold"): (0.1357, 0.2969, 0.42, 1.10),
}


class StudySize(NamedTuple):
    trees: int
    boosted_trees: int
    stride: int
    """Days between refits, walking forward."""


SMALL_SIZE = StudySize(50, 100, 10)
FULL_SIZE = StudySize(500, 3000, 1)


def reproduce(study: Study) -> Findings:
    config = build_paper_config("trees", study)
    size = FULL_SIZE if study.is_full_size else SMALL_SIZE
    config["signals"]["forest"]["trees"] = size.trees
    market_data = load_market_data(config, _SAMPLE.last, study)
    funds = {name: bars.select_span(_SAMPLE) for name, bars in market_data.bars.items()}

    def create_forest(method: str, horizon: int) -> Forest:
        boosting = {"trees": size.boosted_trees, "depth": 8, "min_leaf": 10}
        overrides = {"method": method, "horizon": horizon} | (boosting if method == "boosting" else {})
        return Forest(models.ForestSettings.model_validate(config["signals"]["forest"] | overrides))

    splits = study.run_tasks(
        "Testing single splits",
        {
            key: partial(_predict_single_splits, create_forest(*key[1:]), funds[key[0]])
            for key in product(funds, _METHODS, _HORIZONS)
        },
    )
    walk_forward_results = study.run_tasks(
        "Walking forward",
        {
            (name, horizon, is_purged): partial(
                _predict_walk_forward, create_forest("forest", horizon), funds[name], size.stride, is_purged
            )
            for (name, horizon), is_purged in product(_PUBLISHED, (False, True))
        },
    )
    importances = study.run_tasks(
        "Ranking features",
        {
            name: partial(_compute_feature_importance, name, create_forest("forest", 10), bars)
            for name, bars in funds.items()
        },
    )

    paper = {
        (name, horizon, split, metric): value
        for (name, horizon), rows in _PUBLISHED.items()
        for split, row in zip(("shuffled", "walk-forward"), rows, strict=True)
        for metric, value in zip(("accuracy", "kappa", "ppv", "npv"), row, strict=True)
    }
    pairs = {}
    for name, horizon in _PUBLISHED:
        pairs[name, horizon, "shuffled"] = splits[name, "forest", horizon]
        pairs[name, horizon, "walk-forward"] = (
            walk_forward_results[name, horizon, False],
            walk_forward_results[name, horizon, True],
        )
    forest = _tabulate_predictions(["fund", "horizon", "split"], pairs, paper)
    all_methods = _tabulate_predictions(["fund", "method", "horizon"], splits, {}).drop(columns="paper")
    accuracy = pd.DataFrame(all_methods.xs("accuracy", level="figure")[["protocol", "causal"]])
    return [
        Table("forest", "The random forest. Its causal runs train only on labels that had ended", forest),
        Table(
            "horizons",
            "Every method and horizon: a shuffled split, and the last fifth purged",
            all_methods,
            is_printed=False,
        ),
        *(Chart(f"Accuracy, {name}", _pivot_by_method(accuracy.loc[[name]].droplevel(0))) for name in funds),
        Table(
            "importance",
            "Feature importance at 10 days",
            pd.concat(importances, names=["fund"]),
            is_printed=False,
        ),
        *_evaluate_portfolios(
            config,
            market_data,
            {name: walk_forward_results[name, _HOLDING_DAYS, False][0] for name in funds},
            size.stride,
        ),
    ]


def split_shuffled(row_count: int) -> list[Days]:
    return np.split(np.random.default_rng(0).permutation(row_count), [int(_TRAIN_FRACTION * row_count)])


def fit_and_predict(
    model: Forest, samples: tuple[Floats, Mask], train_rows: Days, test_rows: Days
) -> Predictions:
    features, actual_up = samples
    classifier = model.create_classifier(0).fit(features[train_rows], actual_up[train_rows])
    return classifier.predict(features[test_rows]), actual_up[test_rows]


def _predict_single_splits(model: Forest, bars: Bars) -> tuple[Predictions, Predictions]:
    samples = model.build_samples(bars)
    shuffled_predictions = fit_and_predict(model, samples, *split_shuffled(len(samples[1])))
    return shuffled_predictions, _predict_walk_forward(model, bars, len(bars), is_purged=True)


def _predict_walk_forward(model: Forest, bars: Bars, stride: int, is_purged: bool) -> Predictions:
    """Predict the last fifth of the samples, refitting every `stride` days.

    Unless `is_purged`, a fit includes the previous day's label, whose horizon overlaps the predicted day's.
    That leak is specific to the day of the refit, so only that day is predicted.
    """
    samples = model.build_samples(bars)
    rows = np.arange(len(samples[1]))
    purged_row_count = (model.params.horizon - 1) * is_purged
    folds = [
        fit_and_predict(
            model, samples, rows[: row - purged_row_count], rows[row : row + (stride if is_purged else 1)]
        )
        for row in rows[int(_TRAIN_FRACTION * len(rows)) :: stride]
    ]
    predicted_up, actual_up = (np.concatenate(parts) for parts in zip(*folds, strict=True))
    return predicted_up, actual_up


def _tabulate_predictions(
    levels: list[str], pairs: dict[Any, tuple[Predictions, Predictions]], paper: Cells
) -> pd.DataFrame:
    columns: dict[str, Cells] = {name: {} for name in ("protocol", "causal", "low", "high", "base_rate")}
    for key, pair in pairs.items():
        for name, predictions in zip(("protocol", "causal"), pair, strict=True):
            columns[name] |= {
                (*key, metric): value
                for metric, value in compute_classification_metrics(*predictions).items()
            }
        for name, value in compute_accuracy_interval(*pair[1], key[levels.index("horizon")]).items():
            columns[name][*key, "accuracy"] = value
    return build_comparison_table([*levels, "figure"], paper=paper, **columns)


def _pivot_by_method(accuracy: pd.DataFrame) -> pd.DataFrame:
    curves = pd.DataFrame(accuracy.unstack("method"))
    return curves.set_axis([", ".join(names[::-1]) for names in curves.columns], axis=1)


def _compute_feature_importance(name: str, model: Forest, bars: Bars) -> pd.DataFrame:
    """Return each indicator's share of the Gini decrease, and its permutation importance."""
    features, actual_up = model.build_samples(bars)
    earlier_rows, later_rows = np.split(np.arange(len(actual_up)), [int(_TRAIN_FRACTION * len(actual_up))])
    splits = {
        "protocol": split_shuffled(len(actual_up)),
        "causal": [earlier_rows[: 1 - model.params.horizon], later_rows],
    }
    columns = {"gini, paper": np.divide(_PUBLISHED_GINI[name], sum(_PUBLISHED_GINI[name]))}
    for variant, (train_rows, test_rows) in splits.items():
        classifier = model.create_classifier(0).fit(features[train_rows], actual_up[train_rows])
        columns[f"gini, {variant}"] = classifier.feature_importances_
        permutation_result = permutation_importance(
            classifier, features[test_rows], actual_up[test_rows], random_state=0
        )
        columns[f"accuracy lost, {variant}"] = permutation_result.importances_mean
    return pd.DataFrame(columns, pd.Index(list(compute_indicators(bars)), name="indicator"))


def _evaluate_portfolios(
    config: dict[str, Any], market_data: MarketData, predictions_by_fund: dict[str, Mask], stride: int
) -> Findings:
    """Compare a portfolio that follows the unpurged predictions with a replay of `trees`, without costs."""
    cells: dict[str, Cells] = {"protocol": {}, "causal": {}}
    charts = []
    for name, predicted_up in predictions_by_fund.items():
        bars = market_data.bars[name].select_span(_SAMPLE)
        days = bars.days[INDICATOR_WARM_UP_BARS:-_HOLDING_DAYS]
        days = days[int(_TRAIN_FRACTION * len(days)) :]
        signal = np.zeros(len(bars))
        signal[bars.days.searchsorted(days[::stride])] = predicted_up
        cost_free_parameters = TradingParameters((name,), Costs(*np.zeros((3, 1))), "close")
        trial = Trial(
            {name: bars.assign_columns({"up_probability": signal})},
            cost_free_parameters,
            Span(int(days[0]), int(days[-2])),
        )
        bill_returns = compute_accrual(
            market_data.cash_rates["close"][market_data.cash_rates.find_latest_rows(days[:-1])] / 100, 1
        ) * np.diff(days)

        curves = {}
        for book, strategy, preset_book in (
            ("switching", Trees(), "trees"),
            ("buy and hold", BuyAndHold(), "buy-and-hold"),
        ):
            weights = trial.compute_weights(strategy, {})
            book_config = config["books"][preset_book] | {
                "instruments": [name],
                "fee_bps": 0,
                "slippage_bps": 0,
            }
            equity = replay(
                config | {"books": {book: book_config}}, start=to_date(days[0]), end=to_date(days[-1])
            ).equity
            returns: dict[str, Any] = {
                "protocol": trial.compute_returns(weights).to_numpy() + (1 - weights[:, 0]) * bill_returns,
                "causal": compute_returns(equity["equity"].to_numpy()),
            }
            for variant, daily_returns in returns.items():
                metrics = compute_return_metrics(daily_returns, bill_returns)
                cells[variant] |= {(name, book, metric): metrics[metric] for metric in _METRICS}
                curves[f"{book}, {variant}"] = np.cumprod(1 + daily_returns)
        charts.append(Chart(f"Growth of 1, {name}", pd.DataFrame(curves, to_date_index(days[1:]))))
    paper: Cells = {
        (*key, metric): value
        for key, row in _PUBLISHED_BOOKS.items()
        for metric, value in zip(_METRICS, row, strict=True)
    }
    table = build_comparison_table(["fund", "book", "figure"], paper=paper, **cells)
    return [Table("portfolios", "The fund while the forest says up, else Treasury bills", table), *charts]
