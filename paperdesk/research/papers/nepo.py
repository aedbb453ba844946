"""NEPO: VMD-BiLSTM forecasts of five assets, and the portfolios that DDPG builds on them."""

from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from paperdesk.analytics.returns import compute_returns
from paperdesk.config import models
from paperdesk.config.loading import load_config
from paperdesk.engine.api import replay
from paperdesk.market.bars import Bars, Floats
from paperdesk.market.calendar import Span, to_date, to_day
from paperdesk.portfolio.strategies.baselines import EqualWeight
from paperdesk.portfolio.strategies.book_agents import Nepo
from paperdesk.portfolio.view import TradingParameters
from paperdesk.research.papers.nepo_forecasts import MODELS, Forecaster, compute_trailing_modes
from paperdesk.research.papers.output import Cells, Chart, Findings, Table, build_comparison_table
from paperdesk.research.papers.study import VARIANTS, Study, build_paper_config, load_market_data
from paperdesk.research.papers.trial import (
    TRADING_DAYS_PER_YEAR,
    Trial,
    compute_accuracy_interval,
    compute_classification_metrics,
    compute_return_metrics,
    to_date_index,
)
from paperdesk.signals.registry import compute_forecast_error

_SAMPLE = Span(to_day("2013-01-02"), to_day("2020-02-21"))
_FUNDS = ("FTGC", "GBTC")
_TRAIN_FRACTION = 0.8
_HYPERPARAMETERS = list(product((11, 22, 33), (0.001, 0.01, 0.1)))
_SAMPLE_FRACTIONS = (0.95, 0.9, 0.85, 0.8)
_RISK_FREE = 0.02

# The values of the paper's Tables 2 and 5 that its text quotes.
_PUBLISHED: Cells = {
    ("GOLD", "vmd-bilstm", "accuracy"): 0.93,
    ("BTC", "vmd-bilstm", "accuracy"): 0.854,
}
_PUBLISHED_BOOKS = {
    "nepo": (0.3467, 0.2427),
    "nepo-without-bitcoin": (0.2008, 0.2309),
    "GBTC": (0.1948, 0.9012),
}


class StudySize(NamedTuple):
    epochs: int
    refit_every: int
    """Days between refits in the test. `SMALL_SIZE` never refits."""


SMALL_SIZE = StudySize(50, 9999)
FULL_SIZE = StudySize(200, 90)
STEPS = Nepo().steps


class _Experiment(NamedTuple):
    asset: str
    model: str = "vmd-bilstm"
    hidden: int = 11
    learning_rate: float = 0.01
    share: float = 1.0
    """The leading fraction of the sample that is used. Field names are also column names."""


class _WeeklyEqualWeight(EqualWeight):
    rebalance_every = Nepo.rebalance_every


def reproduce(study: Study) -> Findings:
    config = build_paper_config("nepo", study, *_FUNDS)
    size = FULL_SIZE if study.is_full_size else SMALL_SIZE
    market_data = load_market_data(config, _SAMPLE.last, study)
    # The paper has one row for each day of the stock market.
    days = market_data.bars["SPY"].select_span(_SAMPLE).days
    sampled_bars = {name: bars.take_rows(np.isin(bars.days, days)) for name, bars in market_data.bars.items()}
    assets = {name: bars for name, bars in sampled_bars.items() if name not in _FUNDS}
    params = models.BiLSTMSettings(**config["signals"]["bilstm"], epochs=size.epochs)
    modes = study.run_tasks(
        "Decomposing",
        {name: partial(compute_trailing_modes, bars["index"], params) for name, bars in assets.items()},
    )

    def create_forecaster(experiment: _Experiment, variant: str) -> Forecaster:
        used_days = days[: int(experiment.share * len(days))]
        bars = assets[experiment.asset].select_span(Span(*used_days[[0, -1]].tolist()))
        return Forecaster(
            experiment.model,
            params.model_copy(
                update={"hidden": experiment.hidden, "learning_rate": experiment.learning_rate}
            ),
            bars,
            int(bars.days.searchsorted(used_days[int(_TRAIN_FRACTION * len(used_days))])),
            size.refit_every,
            modes[experiment.asset] if variant == "causal" else None,
        )

    main_experiments = [_Experiment(*pair) for pair in product(assets, (*MODELS, "forecast signal"))]
    hyperparameter_experiments = [
        _Experiment(name, "vmd-bilstm", *hyperparameters)
        for name in assets
        for hyperparameters in _HYPERPARAMETERS
    ]
    length_experiments = [
        _Experiment(name, share=sample_fraction) for name in assets for sample_fraction in _SAMPLE_FRACTIONS
    ]
    forecasters = {
        (experiment, variant): create_forecaster(experiment, variant)
        for experiment, variant in product(
            main_experiments + hyperparameter_experiments + length_experiments, VARIANTS
        )
        if (experiment.model, variant) != ("forecast signal", "protocol")
    }
    forecasts = study.run_tasks("Forecasting", forecasters)

    def tabulate_experiments(experiments: list[_Experiment], levels: list[str]) -> pd.DataFrame:
        columns: dict[str, Cells] = {name: {} for name in (*VARIANTS, "low", "high", "base_rate")}
        for experiment, variant in product(experiments, VARIANTS):
            if (experiment, variant) in forecasts:
                key = tuple(getattr(experiment, level) for level in levels)
                metrics, interval = _score_forecast(
                    forecasters[experiment, variant], forecasts[experiment, variant]
                )
                columns[variant] |= {(*key, metric): value for metric, value in metrics.items()}
                for name, value in interval.items() if variant == "causal" else ():
                    columns[name][*key, "accuracy"] = value
        return build_comparison_table(
            [*levels, "figure"],
            **({"paper": _PUBLISHED} if experiments is main_experiments else {}),
            **columns,
        )

    table = tabulate_experiments(main_experiments, ["asset", "model"])
    accuracy = pd.DataFrame(table.xs("accuracy", level="figure")).dropna(how="all")
    protocol_forecasts = {name: forecasts[_Experiment(name), "protocol"] for name in assets}
    test_span = Span(int(days[int(_TRAIN_FRACTION * len(days))]), _SAMPLE.last)
    return [
        Table("accuracy", "How often the direction over five days was right", accuracy),
        Table(
            "forecasts",
            "With the errors, in prices scaled to 0..1 over the whole sample",
            table,
            is_printed=False,
        ),
        Table(
            "sizes",
            "Hidden size and learning rate",
            tabulate_experiments(hyperparameter_experiments, ["asset", "hidden", "learning_rate"]),
            is_printed=False,
        ),
        Table(
            "lengths",
            "The first part of the sample only",
            tabulate_experiments(length_experiments, ["asset", "share"]),
            is_printed=False,
        ),
        *_evaluate_portfolios(config, sampled_bars, protocol_forecasts, test_span, study),
    ]


def _score_forecast(forecaster: Forecaster, forecast: Floats) -> tuple[dict[str, float], dict[str, float]]:
    """Return the metrics and the accuracy's interval.

    Accuracy excludes forecasts of no change, which the paper's formula would always count as correct.
    """
    prices, horizon = forecaster.bars["index"], forecaster.params.horizon
    predicted_returns = forecast[forecaster.test_start_row : -horizon]
    current_prices = prices[forecaster.test_start_row : -horizon]
    future_prices = prices[forecaster.test_start_row + horizon :]
    scaled_errors = (current_prices * (1 + predicted_returns) - future_prices) / np.ptp(prices)
    has_direction = predicted_returns != 0
    directions = (predicted_returns > 0)[has_direction], (future_prices > current_prices)[has_direction]
    metrics = {"rmse": float(np.sqrt(np.mean(scaled_errors**2))), "mae": float(np.abs(scaled_errors).mean())}
    metrics["accuracy"] = compute_classification_metrics(*directions)["accuracy"]
    return metrics, compute_accuracy_interval(*directions, horizon)


def _evaluate_portfolios(
    config: dict[str, Any],
    sampled_bars: dict[str, Bars],
    protocol_forecasts: dict[str, Floats],
    test_span: Span,
    study: Study,
) -> Findings:
    """Compare whole-series forecasts filled at the decision's close with a replay of the same books."""
    books = config["books"]
    books["equal-weight"]["instruments"] = books["nepo"]["instruments"] = list(protocol_forecasts)
    without_bitcoin = {"instruments": books["nepo-without-bitcoin"]["instruments"]}
    books["equal-weight-without-bitcoin"] = books["equal-weight"] | without_bitcoin
    books |= {
        name: {"strategy": "buy-and-hold", "instruments": [name], "risk": {"enabled": False}}
        for name in _FUNDS
    }
    for book in books.values():
        book["params"] = {"steps": STEPS} if book["strategy"] == "nepo" else {}

    settings = load_config(config).settings
    common_days = reduce(np.intersect1d, (sampled_bars[name].days for name in protocol_forecasts))
    for name, forecast in protocol_forecasts.items():
        error = compute_forecast_error(forecast, sampled_bars[name]["index"], settings.signals.bilstm.horizon)
        sampled_bars[name] = sampled_bars[name].assign_columns(
            {"forecast": forecast, "forecast_error": error}
        )
    trials = {}
    for name, book in books.items():
        histories = {
            asset: sampled_bars[asset].take_rows(np.isin(sampled_bars[asset].days, common_days))
            for asset in book["instruments"]
        }
        trial = Trial(
            histories, TradingParameters(tuple(histories), settings.get_costs(name), "close"), test_span
        )
        trials[name] = partial(
            trial.evaluate_strategy, Nepo(steps=STEPS) if book["params"] else _WeeklyEqualWeight()
        )
    protocol = pd.DataFrame(study.run_tasks("Training agents", trials))

    study.progress("Replaying", 0)
    equity = replay(config, start=to_date(test_span.first), end=to_date(test_span.last)).equity
    curves = equity.pivot(index="date", columns="book", values="equity")[list(books)]
    curves = curves.reindex(to_date_index(common_days[common_days >= test_span.first]))
    causal = pd.DataFrame(compute_returns(curves.to_numpy()), curves.index[1:], curves.columns)
    study.progress("Replaying", 1)

    returns = {"protocol": protocol, "causal": causal}
    quarters = build_comparison_table(
        ["book", "quarter", "figure"],
        **{name: _compute_quarterly_metrics(frame) for name, frame in returns.items()},
    )
    paper: Cells = {
        (book, metric): value
        for book, row in _PUBLISHED_BOOKS.items()
        for metric, value in zip(("return", "volatility"), row, strict=True)
    }
    means = quarters.groupby(["book", "figure"], sort=False).mean()
    means.insert(0, "paper", pd.Series(paper))
    return [
        Table("portfolios", "The mean of the quarters, each scaled to a year", means),
        Table("quarters", "Each quarter, scaled to a year", quarters, is_printed=False),
        *(
            Chart(f"Growth of 1, {name}", (1 + frame).cumprod(), is_log_scale=True)
            for name, frame in returns.items()
        ),
    ]


def _compute_quarterly_metrics(returns: pd.DataFrame) -> Cells:
    """Return metrics per book and quarter. The paper's quarters begin in March and every third month on."""
    cells: Cells = {}
    quarters = pd.DatetimeIndex(returns.index).to_period("Q-NOV").start_time.strftime("%Y-%m")
    for book in returns:
        for quarter, daily_returns in returns[book].groupby(quarters):
            metrics = compute_return_metrics(daily_returns, _RISK_FREE / TRADING_DAYS_PER_YEAR) | {
                "return": daily_returns.mean() * TRADING_DAYS_PER_YEAR
            }
            cells |= {
                (book, quarter, metric): metrics[metric] for metric in ("return", "volatility", "sharpe")
            }
    return cells
