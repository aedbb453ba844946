"""MAMR and other online portfolio selection strategies on the six standard data sets.

Only the `best stock` and `bcrp` benchmarks use hindsight.
"""

import csv
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from scipy.optimize import brentq, minimize
from scipy.stats import linregress, t

from paperdesk.errors import InputError
from paperdesk.market.bars import Floats
from paperdesk.market.calendar import Span, to_day
from paperdesk.market.data import Panel
from paperdesk.portfolio.strategies.online import (
    ExponentialGradient,
    Memory,
    OnlineStrategy,
    Universal,
    create_uniform_weights,
)
from paperdesk.portfolio.strategies.reversion import Anticor, Mamr, Olmar, Pamr
from paperdesk.research.papers.output import Chart, Findings, Table
from paperdesk.research.papers.study import Study, build_paper_config, find_data_file, load_market_data
from paperdesk.research.papers.trial import compute_net_returns, compute_return_metrics

DATA_SETS = ("nyse_o", "nyse_n", "tse", "sp500", "msci", "djia")
_FALLBACK_SPAN = Span(to_day("2000-01-03"), to_day("2019-12-31"))
_COST_RATES = np.arange(11) / 1000
_BATCH_DAYS = 500
_PARAMETER_GRIDS: dict[str, list[float]] = {
    "epsilon": [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100],
    "window": [*range(3, 31)],
    "c1": [1, 2, 5, *range(10, 91, 10)],
    "c2": [11, 15, *range(20, 101, 10)],
}


def compute_online_weights(strategy: OnlineStrategy, relatives: Floats) -> Floats:
    """Return the weights that `strategy` holds during each day, with shape (days, assets)."""
    memory: Memory = {}
    batches = np.split(relatives[:-1], range(_BATCH_DAYS, len(relatives) - 1, _BATCH_DAYS))
    return np.vstack(
        [
            create_uniform_weights(relatives.shape[1]),
            *(strategy.update_weights(memory, batch) for batch in batches),
        ]
    )


def _compute_market_weights(relatives: Floats) -> Floats:
    """Return the weights of an equal-weight portfolio that is never rebalanced."""
    values = np.vstack([np.ones(relatives.shape[1]), relatives[:-1]]).cumprod(axis=0)
    weights: Floats = values / values.sum(axis=1, keepdims=True)
    return weights


def _compute_crp_weights(relatives: Floats) -> Floats:
    """Return the weights of the uniform constant rebalanced portfolio."""
    return np.broadcast_to(create_uniform_weights(relatives.shape[1]), relatives.shape)


def _compute_best_stock_weights(relatives: Floats) -> Floats:
    best_index = np.log(relatives).sum(axis=0).argmax()
    return np.broadcast_to(np.eye(relatives.shape[1])[best_index], relatives.shape)


def _compute_bcrp_weights(relatives: Floats) -> Floats:
    """Return the weights of the constant rebalanced portfolio with the highest final wealth."""

    def compute_loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        gross_returns = relatives @ weights
        gradient = len(gross_returns) - (relatives / gross_returns[:, None]).sum(axis=0)
        return -np.log(gross_returns).sum(), gradient

    asset_count = relatives.shape[1]
    solution = minimize(
        compute_loss_and_gradient,
        create_uniform_weights(asset_count),
        jac=True,
        bounds=[(0, 1)] * asset_count,
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
        tol=1e-12,
    )
    return np.broadcast_to(solution.x / solution.x.sum(), relatives.shape)


STRATEGIES: dict[str, Callable[[Floats], Floats]] = {
    "market": _compute_market_weights,
    "best stock": _compute_best_stock_weights,
    "bcrp": _compute_bcrp_weights,
    "crp": _compute_crp_weights,
    "up": partial(compute_online_weights, Universal()),
    "eg": partial(compute_online_weights, ExponentialGradient()),
    "anticor": partial(compute_online_weights, Anticor()),
    "pamr": partial(compute_online_weights, Pamr()),
    "olmar": partial(compute_online_weights, Olmar()),
    "mamr a": partial(compute_online_weights, Mamr(loss="a")),
    "mamr b": partial(compute_online_weights, Mamr(loss="b")),
    "mamr b mix": partial(compute_online_weights, Mamr(window=30, mix=True)),
}


def reproduce(study: Study) -> Findings:
    data_sets = (
        {name: read_relatives(study.data_directory, name) for name in DATA_SETS}
        if study.data_directory
        else _load_fallback_data_set(study)
    )
    all_data_sets = data_sets | {
        f"{name} reversed": 1 / relatives[::-1] for name, relatives in data_sets.items()
    }
    weights_by_data_set = study.run_tasks(
        "Running strategies",
        {name: partial(_compute_weights_by_strategy, relatives) for name, relatives in all_data_sets.items()},
    )

    def tabulate_metric(
        compute_metric: Callable[[Floats, Floats], float], selected_sets: dict[str, Floats] = data_sets
    ) -> pd.DataFrame:
        cells = {
            name: {
                strategy: compute_metric(weights, selected_sets[name])
                for strategy, weights in weights_by_data_set[name].items()
            }
            for name in selected_sets
        }
        return pd.DataFrame(cells).rename_axis("strategy")

    def tabulate_risk_metric(metric: str) -> pd.DataFrame:
        return tabulate_metric(
            lambda weights, relatives: compute_return_metrics(compute_net_returns(weights, relatives))[metric]
        )

    wealth = tabulate_metric(_compute_final_wealth, all_data_sets)
    delayed_wealth = tabulate_metric(
        lambda weights, relatives: _compute_final_wealth(np.vstack([weights[:1], weights[:-1]]), relatives)
    )
    t_tests = {
        (name, strategy): _run_t_test(weights_by_data_set[name][strategy], relatives)
        for name, relatives in data_sets.items()
        for strategy in ("mamr a", "mamr b")
    }
    risks = pd.concat(
        {metric: tabulate_risk_metric(metric) for metric in ("volatility", "drawdown", "sharpe", "calmar")},
        names=["figure"],
    )
    findings: Findings = [
        Table(
            "wealth",
            "Final wealth with no costs. MAMR's two losses are reconstructions",
            wealth[[*data_sets]],
        ),
        Table("wealth-reversed", "The same on the reversed sets", wealth.drop(columns=[*data_sets])),
        Table("wealth-late", "Final wealth when each order fills one close later", delayed_wealth.iloc[4:]),
        Table(
            "t-test",
            "MAMR's daily returns against the market's",
            pd.DataFrame(t_tests).T.rename_axis(["set", "rule"]),
        ),
        Table("risk", "Risk, and return over risk, at a risk-free rate of zero", risks, is_printed=False),
        Table(
            "break-even",
            "The round-trip cost rate that leaves no lead over the market",
            tabulate_metric(_find_break_even_rate).iloc[3:],
        ),
    ]

    rates = pd.Index(_COST_RATES, name="cost rate")
    costs = pd.concat(
        {rate: tabulate_metric(partial(_compute_final_wealth, rate=rate)) for rate in _COST_RATES},
        names=[rates.name],
    )
    findings.append(Table("costs", "Final wealth against the round-trip cost rate", costs, is_printed=False))
    findings += [
        Chart(f"Wealth against cost, {name}", costs[name].unstack(), is_log_scale=True) for name in data_sets
    ]
    sensitivity = pd.DataFrame(
        study.run_tasks(
            "Varying MAMR",
            {name: partial(_compute_sensitivity, relatives) for name, relatives in data_sets.items()},
        )
    )
    sensitivity = sensitivity.rename_axis(["parameter", "loss", "value"])
    findings.append(
        Table("sensitivity", "MAMR's final wealth, one parameter at a time", sensitivity, is_printed=False)
    )
    return findings + [
        Chart(
            f"Wealth against {name}, loss {loss}",
            group.droplevel([0, 1]).rename_axis(str(name)),
            is_log_scale=True,
        )
        for (name, loss), group in sensitivity.groupby(["parameter", "loss"], sort=False)
    ]


def read_relatives(data_directory: Path, name: str) -> Floats:
    """Return price relatives with shape (days, assets), from a CSV file or an OLPS toolbox `.mat` file."""
    path = find_data_file(data_directory, f"{name}.csv", f"{name.replace('_', '-')}.mat")
    try:
        if path.suffix == ".mat":
            (table,) = (value for key, value in scipy.io.loadmat(path).items() if not key.startswith("__"))
        else:
            table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig")
            if pd.to_numeric(table.columns.to_series(), errors="coerce").notna().any():
                raise ValueError("the first line must be a header of asset names")
        relatives = np.ascontiguousarray(table, dtype=np.float64)
    except (ValueError, csv.Error, scipy.io.matlab.MatReadError) as error:
        raise InputError(f"{path}: not a table of price relatives: {error}") from None
    if (
        len(relatives) < 3
        or not ((relatives > 0) & np.isfinite(relatives)).all()
        or np.abs(np.log(np.median(relatives, axis=0))).max() > 0.1
    ):
        raise InputError(
            f"{path}: expected at least 3 rows of price relatives (close / previous close), "
            "all finite and positive, with each column's median near 1"
        )
    return relatives


def _load_fallback_data_set(study: Study) -> dict[str, Floats]:
    """Return the relatives of the preset's stocks, since no data source provides the six data sets."""
    market_data = load_market_data(build_paper_config("mamr", study), _FALLBACK_SPAN.last, study)
    prices = Panel(market_data, list(market_data.bars), _FALLBACK_SPAN)["index"]
    prices = prices[~np.isnan(prices).any(axis=1)]
    return {"preset": np.ascontiguousarray(prices[1:] / prices[:-1])}


def _compute_weights_by_strategy(relatives: Floats) -> dict[str, Floats]:
    return {name: compute_weights(relatives) for name, compute_weights in STRATEGIES.items()}


def _compute_final_wealth(weights: Floats, relatives: Floats, rate: float = 0) -> float:
    """Return the final value of an initial wealth of 1. As in the paper, `rate` is a round-trip cost."""
    return float(np.prod(1 + compute_net_returns(weights, relatives, rate / 2)))


def _find_break_even_rate(weights: Floats, relatives: Floats) -> float:
    """Return the cost rate at which final wealth equals the market's, or NaN if there is no such rate."""
    market_weights = _compute_market_weights(relatives)

    def compute_excess_wealth(rate: float) -> float:
        return (
            _compute_final_wealth(weights, relatives, rate)
            / _compute_final_wealth(market_weights, relatives, rate)
            - 1
        )

    return (
        float(brentq(compute_excess_wealth, 0, 0.99))
        if compute_excess_wealth(0) > 1e-9 and compute_excess_wealth(0.99) < 0
        else np.nan
    )


def _run_t_test(weights: Floats, relatives: Floats) -> dict[str, float]:
    """Regress the strategy's returns on the market's, and test whether the intercept is positive."""
    returns = compute_net_returns(weights, relatives)
    market_returns = compute_net_returns(_compute_market_weights(relatives), relatives)
    regression = linregress(market_returns, returns)
    statistic = regression.intercept / regression.intercept_stderr
    return {
        "mean": returns.mean(),
        "market": market_returns.mean(),
        "days ahead": (returns > market_returns).mean(),
        "alpha": regression.intercept,
        "beta": regression.slope,
        "t": statistic,
        "p": t.sf(statistic, len(returns) - 2),
    }


def _compute_sensitivity(relatives: Floats) -> dict[tuple[str, str, float], float]:
    return {
        (name, loss, value): _compute_final_wealth(
            compute_online_weights(Mamr.model_validate({name: value, "loss": loss}), relatives), relatives
        )
        for name, values in _PARAMETER_GRIDS.items()
        for loss in "ab"
        for value in values
    }
