"""ART-DRL: three methods and four algorithms on five petroleum instruments."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from paperdesk.config.loading import load_config
from paperdesk.market.calendar import Span, to_day
from paperdesk.portfolio.agents.spec import Algorithm
from paperdesk.portfolio.strategies.art_drl import ArtDrl, Score, compute_scores
from paperdesk.portfolio.strategies.baselines import BuyAndHold
from paperdesk.portfolio.strategies.book_agents import SingleAgent
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.view import TradingParameters
from paperdesk.research.papers.output import Cells, Chart, Findings, Table, build_comparison_table
from paperdesk.research.papers.study import VARIANTS, Study, Variant, build_paper_config, load_market_data
from paperdesk.research.papers.trial import Policies, Trial, compute_return_metrics

SMALL_STEPS = 16_384
FULL_STEPS = 100_000

_SAMPLE = Span(to_day("2014-01-01"), to_day("2024-01-31"))
_ALGORITHMS: tuple[Algorithm, ...] = get_args(Algorithm)
_LOOK_AHEAD_SCORE = "pnl, traded day included"
_METRICS = ("sharpe", "sortino", "calmar", "return", "drawdown")

# The paper's Tables 1 to 3, as printed. Some are invalid: drawdowns above 1, and 19.17 for 1.353 / 0.256.
_PUBLISHED = {
    ("method 1", "dqn"): (0.343, 0.496, -0.408, -0.104, 0.514),
    ("method 1", "ppo"): (0.525, 0.117, 0.011, -0.223, 0.812),
    ("method 1", "a2c"): (0.020, 0.031, 0.002, -0.237, 0.549),
    ("method 1", "ddpg"): (0.032, 2125.8, 160.335, -0.0395, 0.999),
    ("method 2", "dqn"): (2.028, 5.349, 0.088, 1.476, 16.594),
    ("method 2", "ppo"): (2.041, 5.734, 1.977, 1.450, 0.752),
    ("method 2", "a2c"): (1.413, 2.007, 0.536, 0.933, 1.729),
    ("method 2", "ddpg"): (0.723, 1.029, 0.225, 1.356, 1.982),
    ("method 3", "pnl"): (4.340, 57.766, 19.17, 1.353, 0.256),
}


class _Scenario(NamedTuple):
    """A train/test split and overrides of the preset's parameters. An override of None skips the method."""

    train_fraction: float = 0.9
    method_1_overrides: dict[str, float] | None = None
    method_2_overrides: dict[str, float] | None = None
    """Also applies to Method 3, which switches among the agents of Method 2."""


_SCENARIOS = {
    "90/10": _Scenario(0.9, {}, {}),
    "80/20": _Scenario(0.8, {}, {}),
    "70/30": _Scenario(0.7, {}, {}),
    **{
        f"alpha {alpha}, beta {beta}": _Scenario(method_1_overrides={"alpha": alpha, "beta": beta})
        for alpha, beta in ((0.005, 0.95), (0.001, 0.9), (0.01, 0.8))
    },
    **{
        f"discount {discount}": _Scenario(method_2_overrides={"discount": discount})
        for discount in (0.1, 0.99)
    },
}
# The paper's Table 6, which varies alpha and beta too, although Method 3's reward has neither.
_PUBLISHED_SHARPE = {"90/10": 4.340, "discount 0.1": 4.105, "discount 0.99": 3.988}


def reproduce(study: Study) -> Findings:
    config = build_paper_config("art-drl", study)
    histories = {
        name: bars.select_span(_SAMPLE)
        for name, bars in load_market_data(config, _SAMPLE.last, study).bars.items()
    }
    days = histories["BRENT"].days
    costs = load_config(config).settings.get_costs("method-3")
    step_params = {"steps": FULL_STEPS if study.is_full_size else SMALL_STEPS}

    def create_trial(scenario: _Scenario, variant: Variant) -> Trial:
        trading_parameters = TradingParameters(
            tuple(histories), costs, "close" if variant == "protocol" else "next"
        )
        return Trial(
            histories,
            trading_parameters,
            Span(int(days[int(scenario.train_fraction * len(days))]), _SAMPLE.last),
        )

    def create_agents(scenario: _Scenario) -> Iterator[tuple[tuple[str, str], Strategy]]:
        method_1_params, method_2_params = (
            config["books"][book]["params"] | step_params for book in ("method-1", "method-3")
        )
        for name in _ALGORITHMS if scenario.method_1_overrides is not None else ():
            yield (
                ("method 1", name),
                SingleAgent(**method_1_params | {"algorithm": name} | (scenario.method_1_overrides or {})),
            )
        for name in _ALGORITHMS if scenario.method_2_overrides is not None else ():
            yield (
                ("method 2", name),
                ArtDrl(**method_2_params | {"algorithms": [name]} | (scenario.method_2_overrides or {})),
            )

    runs = list(product(_SCENARIOS, VARIANTS))
    policies = study.run_tasks(
        "Training agents",
        {
            (name, variant, key): partial(create_trial(_SCENARIOS[name], variant).fit_policies, strategy)
            for name, variant in runs
            for key, strategy in create_agents(_SCENARIOS[name])
        },
    )
    returns = study.run_tasks(
        "Testing",
        {
            (name, variant): partial(
                _evaluate_agents,
                create_trial(_SCENARIOS[name], variant),
                {
                    key: (strategy, policies[name, variant, key])
                    for key, strategy in create_agents(_SCENARIOS[name])
                },
            )
            for name, variant in runs
        },
    )

    cells: dict[str, Cells] = {"paper": {}, "protocol": {}, "causal": {}}
    cells["paper"] = {(name, "method 3", "pnl", "sharpe"): value for name, value in _PUBLISHED_SHARPE.items()}
    for key, row in _PUBLISHED.items():
        cells["paper"] |= {
            ("90/10", *key, metric): value for metric, value in zip(_METRICS, row, strict=True)
        }
    for (name, variant), books in returns.items():
        for key, daily_returns in books.items():
            metrics = compute_return_metrics(daily_returns)
            cells[variant] |= {(name, *key, metric): metrics[metric] for metric in _METRICS}
    table = build_comparison_table(["setting", "method", "agent", "figure"], **cells)
    main_table, sharpe = pd.DataFrame(table.xs("90/10")), pd.DataFrame(table.xs("sharpe", level="figure"))
    return [
        Table(
            "sharpe", "Sharpe ratios, with heating oil in place of gasoil", pd.DataFrame(sharpe.xs("90/10"))
        ),
        Table("methods", "Every figure of the 90/10 split", main_table, is_printed=False),
        Table(
            "switching",
            "Method 3's Sharpe ratio in each setting",
            pd.DataFrame(sharpe.xs("method 3", level="method")).query("agent.str.startswith('pnl')"),
        ),
        Table("sensitivity", "Other splits and rewards", table, is_printed=False),
        *(
            Chart(
                f"Growth of 1, {variant}",
                (
                    1
                    + pd.DataFrame(
                        {" ".join(key): series for key, series in returns["90/10", variant].items()}
                    )
                ).cumprod(),
            )
            for variant in VARIANTS
        ),
    ]


def _evaluate_agents(
    trial: Trial, agents: dict[tuple[str, str], tuple[Strategy, Policies]]
) -> dict[tuple[str, str], pd.Series[float]]:
    weights = {key: trial.compute_weights(*agent) for key, agent in agents.items()}
    if ("method 2", "ppo") in agents:
        method_2_keys = [("method 2", name) for name in _ALGORITHMS]
        policies: Policies = {name: agents[method, name][1][name] for method, name in method_2_keys}
        base_params = agents[method_2_keys[0]][0].model_dump()
        for score in get_args(Score):
            switching = ArtDrl(**base_params | {"algorithms": _ALGORITHMS, "score": score})
            weights["method 3", score] = trial.compute_weights(switching, policies)
        if trial.trading_parameters.fill == "close":
            # The paper does not say whether its five-day window includes the traded day. Here it does.
            profits = np.column_stack([trial.compute_returns(weights[key]) for key in method_2_keys])
            days = np.arange(len(profits))
            best_agent_indices = [
                compute_scores("pnl", profits[max(day + 1 - base_params["window"], 0) : day + 1]).argmax()
                for day in days
            ]
            weights["method 3", _LOOK_AHEAD_SCORE] = np.array([weights[key] for key in method_2_keys])[
                best_agent_indices, days
            ]
    weights["buy and hold", ""] = trial.compute_weights(BuyAndHold(), {})
    return {key: trial.compute_returns(book_weights) for key, book_weights in weights.items()}
