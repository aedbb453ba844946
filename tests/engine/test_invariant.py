"""Given the same inputs, the ledger is the same, however history is split into spans."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paperdesk
from paperdesk.config.loading import PRESETS_DIRECTORY, read_preset
from paperdesk.engine.verify import verify_ledger
from paperdesk.portfolio.loading import BUILT_IN_STRATEGIES
from paperdesk.portfolio.strategy import Strategy
from tests.helpers import (
    SMALL_AGENTS,
    SMALL_SIGNALS,
    read_exports,
    read_table,
    run_cycle,
    write_config,
    write_event_market,
    write_futures_market,
)
from tests.ledger.tampering import execute_ledger_edit

START, END = "2020-12-10", "2021-01-25"
DATES = pd.date_range(START, END).strftime("%Y-%m-%d").tolist()
PARAMETERS = {
    "art-drl": SMALL_AGENTS | {"short": True},
    "anticor": {"window": 4},
    "nepo": SMALL_AGENTS,
    "single-agent": SMALL_AGENTS,
    "up": {"samples": 50},
    "fixed": {"weights": {"FUND": 0.9, "COIN": -0.4, "LATE": 0.2, "WTI": -0.3, "TIME": 0.4}},
}
RANDOM_CONDITIONS_STRATEGY = """
import numpy as np
import pandas as pd
from paperdesk import KEEP, Strategy, Target

class RandomConditions(Strategy):
    seed: int

    def decide(self, view):
        view.notes["account"] = repr(view.account)
        random = np.random.default_rng([self.seed, view.date.toordinal()])
        if random.random() < 0.3:
            return None
        targets = {}
        for name in view.instruments:
            close = view.bars[name]["close"].iloc[-1]
            if random.random() < 0.6:
                targets[name] = KEEP
                continue
            side = random.choice([1, -1])
            step = side * abs(close) * 0.01
            levels = {
                "limit": close + step * random.uniform(-1, 1),
                "entry_stop": close + step * random.integers(2),
                "stop": close - step * random.uniform(1, 4),
                "take_profit": close + step * random.uniform(1, 4),
                "trail": np.float32(random.uniform(0.01, 0.05)),
            }
            levels = {field: level for field, level in levels.items() if random.random() < 0.4}
            targets[name] = Target(side * random.choice([0, 0.1, 0.35]), **levels)
        return pd.Series(targets)
"""


def build_config(directory, strategies, seed=0, **book):
    books = {name: {"strategy": name, "params": PARAMETERS.get(name, {}), **book} for name in strategies}
    books["own"] = {
        "strategy": f"{PRESETS_DIRECTORY}/momentum.py.txt:Momentum",
        "params": {"lookback": 5},
        **book,
    }
    instruments = write_event_market(directory, seed) | write_futures_market(directory, seed)
    return {
        "start": START,
        "cash_rate": 3.0,
        "instruments": instruments,
        "books": books,
        "signals": SMALL_SIGNALS,
    }


def assert_reconciles(state, cash):
    for _, book in read_table(state, "equity").groupby("book"):
        cents = (book.select_dtypes("float") * 100).round()
        components = cents.eval("price_moves + dividends + interest - borrow - fees - slippage + cash_flow")
        assert components.tolist() == np.diff(cents.equity, prepend=cash * 100).tolist()
    positions = read_table(state, "positions").query("contract == ''")
    position_values = (positions.quantity * positions.price).groupby([positions.date, positions.book]).sum()
    equity = read_table(state, "equity").set_index(["date", "book"])
    assert (equity.equity - equity.cash).sub(position_values, fill_value=0).abs().max() <= 0.02


BOOK_SETTINGS = st.fixed_dictionaries(
    {
        "cash": st.sampled_from([3_000, 5_000_000]),
        "fill": st.sampled_from(["next", "close"]),
        "rebalance_every": st.sampled_from([1, 3, 11]),
        "risk": st.fixed_dictionaries(
            {
                "enabled": st.sampled_from([True, True, False]),
                "max_weight": st.sampled_from([0.3, 1.0]),
                "max_gross": st.sampled_from([0.7, 1.0, 2.0]),
                "max_drawdown": st.sampled_from([0.03, 0.25]),
                "cooldown": st.integers(1, 9),
            }
        ),
    }
)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 99),
    book=BOOK_SETTINGS,
    span=st.integers(1, 9),
    stops=st.sets(st.sampled_from(DATES), max_size=5),
)
def test_ledger_independent_of_span_boundaries(tmp_path_factory, seed, book, span, stops):
    directory = tmp_path_factory.mktemp("desk")
    model_free_strategies = [
        name
        for name, strategy_class in BUILT_IN_STRATEGIES.items()
        if not strategy_class.signals and strategy_class.get_agent_specs is Strategy.get_agent_specs
    ]
    model_free_strategies.remove("crp")  # another name for equal-weight
    config = build_config(directory, model_free_strategies, seed, **book)
    paperdesk.replay(config, end=END, state=directory / "replay")
    paperdesk.replay(config, end=END, state=directory / "short-spans", span=span)
    for stop in [*sorted(stops), END]:
        run_cycle(config, directory / "live", stop)
    assert (
        read_exports(directory / "replay")
        == read_exports(directory / "short-spans")
        == read_exports(directory / "live")
    )
    assert_reconciles(directory / "replay", book["cash"])


@pytest.mark.parametrize(
    ("seed", "book"),
    [
        (0, {"cash": 5_000_000, "risk": {"max_drawdown": 0.03, "cooldown": 2, "regime_scale": 0.5}}),
        (1, {"cash": 5_000_000, "fill": "close", "risk": {"max_weight": 0.3, "max_gross": 0.7}}),
        (2, {"cash": 3_000, "rebalance_every": 3, "risk": {"enabled": False}}),
    ],
)
def test_price_conditions_independent_of_span_boundaries(tmp_path, seed, book):
    (tmp_path / "conditions.py").write_text(RANDOM_CONDITIONS_STRATEGY)
    book = book | {
        "strategy": f"{tmp_path / 'conditions.py'}:RandomConditions",
        "params": {"seed": seed},
        "deposit": {"amount": book["cash"] * (0.1 if seed % 2 else -0.05), "every": "week"},
        "fee_min": 2,
        "fee_per_unit": 0.01,
    }
    config = build_config(tmp_path, [], seed) | {"books": {"conditions": book}}
    result = paperdesk.replay(config, end=END, state=tmp_path / "replay")
    assert result.fills.reason.isin(["stop", "trail", "take-profit"]).any()
    paperdesk.replay(config, end=END, state=tmp_path / "daily", span=1)
    for stop in (DATES[9 + seed], DATES[30 + seed], END):
        run_cycle(config, tmp_path / "live", stop)
    expected = read_exports(tmp_path / "replay")
    assert read_exports(tmp_path / "daily") == read_exports(tmp_path / "live") == expected
    assert_reconciles(tmp_path / "replay", book["cash"])
    assert "verified" in verify_ledger(tmp_path / "live", strict=True)


@pytest.fixture(scope="module")
def model_replay(tmp_path_factory):
    """Replay every built-in strategy across a refit, and return the configuration and state directory."""
    directory = tmp_path_factory.mktemp("modelled")
    config = build_config(directory, BUILT_IN_STRATEGIES, cash=5_000_000)
    config["books"]["weekly"] = config["books"]["art-drl"] | {"rebalance_every": 5}
    paper_parameters = tomllib.loads(read_preset("art-drl"))["books"]["method-3"]["params"]
    config["books"]["paper"] = config["books"]["art-drl"] | {
        "params": paper_parameters | SMALL_AGENTS | {"algorithms": ["a2c", "ddpg"], "score": "sortino"},
        "instruments": ["FUND", "LATE", "TIME"],
    }
    config["books"]["mix"] = config["books"]["mamr"] | {"params": {"mix": True, "window": 8, "loss": "a"}}
    candidate_parameters = {
        "algorithms": ["dqn"],
        "books": ["mamr", "nepo", "trees", "own", "buy-and-hold"],
        "window": 3,
    }
    config["books"]["follower"] = config["books"]["art-drl"] | {
        "params": PARAMETERS["art-drl"] | candidate_parameters
    }
    result = paperdesk.replay(config, end=END, state=directory / "replay")
    assert set(result.fills.query("reason == 'roll'").instrument) == {"WTI", "CRACK", "TIME"}
    assert set(result.fills.book) == set(config["books"])
    assert result.signals.up_probability.nunique() > 50 and result.signals.forecast.nunique() > 50
    assert not result.alerts.message.str.contains("Error").any()
    return config, directory / "replay"


def test_model_ledger_identical_with_one_day_spans(model_replay, tmp_path, empty_cache):
    empty_cache()
    paperdesk.replay(model_replay[0], end=END, state=tmp_path / "state", span=1)
    assert read_exports(tmp_path / "state") == read_exports(model_replay[1])


def test_model_ledger_identical_for_daemon_on_redis(
    model_replay, tmp_path, empty_cache, redis_executable, cli
):
    empty_cache()
    write_config(tmp_path, model_replay[0])
    for stop in ("2020-12-31", "2021-01-02", END):
        assert cli("run", "--once", "--until", stop)[0] == 0
    assert read_exports(tmp_path / "paperdesk-state") == read_exports(model_replay[1])
    assert verify_ledger(tmp_path / "paperdesk-state").startswith("verified 47 days")


def test_populated_cache_gives_same_ledger_without_jobs(model_replay, tmp_path, monkeypatch):
    monkeypatch.setattr("paperdesk.bus.local.JobExecutor.submit_job", None)
    paperdesk.replay(model_replay[0], end=END, state=tmp_path / "state")
    assert read_exports(tmp_path / "state") == read_exports(model_replay[1])


def test_replay_from_ledger_needs_no_source_or_fit(model_replay, tmp_path, empty_cache, cli, monkeypatch):
    empty_cache()
    monkeypatch.setattr("paperdesk.bus.local.create_process_pool", None)
    assert cli("replay", "--from", model_replay[1], "--state", "again", "--span", 9)[0] == 0
    assert read_exports(tmp_path / "again") == read_exports(model_replay[1])


@pytest.mark.parametrize("date", ["2020-12-31", "2021-01-08"])
def test_later_prices_do_not_affect_earlier_results(model_replay, tmp_path, date):
    config = model_replay[0] | {"instruments": write_event_market(tmp_path) | write_futures_market(tmp_path)}
    for path in tmp_path.glob("*.csv"):
        prices = pd.read_csv(path, index_col="date", dtype=str)
        is_after_date, columns = prices.index > date, prices.columns.difference(["stock_splits", "contract"])
        prices = prices.astype(dict.fromkeys(columns, float))
        prices.loc[is_after_date, columns] *= np.random.default_rng(0).uniform(
            0.7, 1.3, (is_after_date.sum(), len(columns))
        )
        prices.to_csv(path)
    paperdesk.replay(config, end=END, state=tmp_path / "state")
    for name, text in read_exports(model_replay[1]).items():
        changed = read_exports(tmp_path / "state", [name])[name]
        assert changed != text
        # An order's outcome and filled quantity describe later days.
        column_count = 6 if name == "orders" else None
        changed_rows, original_rows = (
            [row.split(",")[:column_count] for row in export.splitlines() if row[:10] <= date]
            for export in (changed, text)
        )
        assert changed_rows == original_rows


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE fills SET price = price + 0.01 WHERE date = '2021-01-05'", "2021-01-05: fills .* price is"),
        ("DELETE FROM fills WHERE date = '2021-01-05'", "2021-01-05: fills .* missing"),
        ("UPDATE equity SET cash = 1 WHERE date >= '2021-01-09'", "2021-01-09: equity .* cash is 1.0"),
        ("UPDATE signals SET value = 0.25 WHERE date = '2021-01-07'", "2021-01-07: signals .* value is 0.25"),
        ("UPDATE bars SET close = close * 1.01 WHERE date = '2021-01-11'", "2021-01-11"),
        (
            "INSERT INTO positions VALUES ('2021-01-03', 'own', 'X', '', 1, 1)",
            "2021-01-03: positions .* should not",
        ),
        ("UPDATE states SET strategy = '[]'", "2021-01-25: the books' saved state"),
        (
            "DELETE FROM fits WHERE model = 'ppo' AND date = '2021-01-01'",
            "2021-01-01: the ppo fit of art-drl is missing",
        ),
        ("UPDATE fits SET weights = substr(weights, 1, 99) WHERE model = 'ppo'", "weights are damaged"),
    ],
)
def test_verify_reports_date_of_edit(model_replay, tmp_path, statement, message):
    (tmp_path / "ledger.sqlite").write_bytes((model_replay[1] / "ledger.sqlite").read_bytes())
    assert execute_ledger_edit(tmp_path, statement)
    with pytest.raises(paperdesk.PaperdeskError, match=message):
        verify_ledger(tmp_path)
