"""The fills of each order type, compared with backtrader's on real bars and without costs.

A trial places one order, and closes what is left of it before the next trial. A trial whose fills differ must
meet the definition of one of the known causes, or the benchmark fails.
"""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import paperdesk
from benchmarks.harness import Measurement, get_data_path, run_peer

_PEER_SCRIPT = Path(__file__).with_name("peers") / "with_backtrader_orders.py"
_TRIAL_BARS = 10
_QUANTITY = 10
# Each instrument's kind, and the fraction of the close that is one step.
_MARKETS = frozendict({"SPY": ("equity", 0.01), "BTC-USD": ("crypto", 0.03)})
# Levels are in steps from the decision's close, in the direction of the position.
_ORDER_TYPES = frozendict(
    {
        "market": {},
        "limit": {"limit": -1},
        "entry stop": {"entry_stop": 1},
        "stop-limit": {"entry_stop": 1, "limit": 1.2},
        "stop-limit, limit before the stop": {"entry_stop": 1, "limit": 0.7},
        "stop": {"stop": -2},
        "take-profit": {"take_profit": 2},
        "bracket": {"stop": -1, "take_profit": 1},
        "bracket, limit entry": {"limit": -0.5, "stop": -2, "take_profit": 1},
        "trailing stop": {"trail": 2},
    }
)
_STRATEGY = """
from paperdesk import Strategy, Target

class Scripted(Strategy):
    orders: dict

    def decide(self, view):
        if (date := str(view.date)[:10]) not in self.orders:
            return None
        if not (levels := dict(self.orders[date])):
            return {}
        # The extra half share is lost in rounding to whole lots.
        quantity = levels.pop("quantity")
        value = (quantity + (0.5 if quantity > 0 else -0.5)) * view.array("close")[-1, 0]
        return {"X": Target(value / view.account.equity, **levels)}
"""

type Fills = list[tuple[str, float, float]]
"""Each fill's date, signed quantity and price."""
type Orders = dict[str, dict[str, float]]
"""By date, an order's quantity and levels. An empty order closes the position."""


def compare_order_types(directory: Path) -> Iterator[Measurement]:
    outcomes = {order_type: Counter[str]() for order_type in _ORDER_TYPES}
    for name, (kind, step) in _MARKETS.items():
        bars = pd.read_csv(get_data_path(f"daily/{name}.csv"), index_col="date")
        bars = bars.loc["2018":"2024-12-31", ["open", "high", "low", "close"]].round(2)
        for order_type, outcome in _compare_trials(directory, bars, kind, step):
            outcomes[order_type][outcome] += 1
    for order_type, counts in outcomes.items():
        for outcome, count in counts.most_common():
            yield Measurement(f"Fills, {order_type}: {outcome}", count, f"of {counts.total()} trials")


def _compare_trials(directory: Path, bars: pd.DataFrame, kind: str, step: float) -> Iterator[tuple[str, str]]:
    """Yield each trial's order type and outcome."""
    scenarios = {
        f"{order_type}/{side}": _build_orders(bars, levels, side, step)
        for order_type, levels in _ORDER_TYPES.items()
        for side in (1, -1)
    }
    controls = {
        f"{name}/control": {date: order and order | {"follows_extremes": 1} for date, order in orders.items()}
        for name, orders in scenarios.items()
        if name.startswith("trailing stop")
    }
    bars.to_csv(directory / "bars.csv")
    (directory / "orders.json").write_text(json.dumps(scenarios | controls))
    peer_fills = run_peer(_PEER_SCRIPT, directory / "bars.csv", directory / "orders.json")
    fills = _replay_scenarios(directory, scenarios, kind, bars.index[0])
    for name, orders in scenarios.items():
        dates = [date for date, order in orders.items() if order]
        results = fills[name], peer_fills[name], peer_fills.get(f"{name}/control", peer_fills[name])
        for date, *trial in zip(dates, *(_split_trials(result, dates) for result in results), strict=True):
            outcome = _classify_trial(bars, orders[date], *trial)
            assert outcome, f"the fills of {orders[date]} on {date} differ for no known cause: {trial[:2]}"
            yield name.partition("/")[0], outcome


def _build_orders(bars: pd.DataFrame, levels: dict[str, float], side: int, step: float) -> Orders:
    orders: Orders = {}
    for row in range(0, len(bars) - _TRIAL_BARS, _TRIAL_BARS):
        close = float(bars.close.iloc[row])
        orders[bars.index[row]] = {"quantity": side * _QUANTITY} | {
            field: steps * step if field == "trail" else round(close * (1 + side * steps * step), 2)
            for field, steps in levels.items()
        }
        orders[bars.index[row + _TRIAL_BARS - 1]] = {}
    return orders


def _replay_scenarios(
    directory: Path, scenarios: dict[str, Orders], kind: str, start: str
) -> dict[str, Fills]:
    (directory / "scripted.py").write_text(_STRATEGY)
    book = {"strategy": f"{directory / 'scripted.py'}:Scripted", "cash": 10_000_000}
    book |= {"fee_bps": 0, "slippage_bps": 0, "risk": {"enabled": False}}
    books = {
        f"b{index}": book | {"params": {"orders": orders}} for index, orders in enumerate(scenarios.values())
    }
    instrument = {"kind": kind, "source": f"file:{directory / 'bars.csv'}", "prices": "raw", "lot": 1}
    fills = paperdesk.replay({"start": start, "instruments": {"X": instrument}, "books": books}).fills
    fills = fills.astype({"date": str}).set_index("book")[["date", "quantity", "price"]]
    return {
        name: list(fills.loc[[book_name]].itertuples(index=False, name=None))
        for name, book_name in zip(scenarios, books, strict=True)
    }


def _split_trials(fills: Fills, decision_dates: list[str]) -> list[Fills]:
    trials: list[Fills] = [[] for _ in decision_dates]
    for date, quantity, price in fills:
        trials[bisect_left(decision_dates, date) - 1].append((date, quantity, round(price, 5)))
    return trials


def _classify_trial(
    bars: pd.DataFrame, order: dict[str, float], fills: Fills, peer_fills: Fills, control_fills: Fills
) -> str | None:
    """Return "equal", the cause of the difference, or None. In `control_fills`, a stop trails the highs."""
    if fills == peer_fills:
        return "equal" if fills else "equal, no fill"
    if fills == control_fills:
        return "backtrader trails closes"
    if not fills:
        return None
    (entry_date, _, entry_price), (exit_date, _, exit_price) = fills
    side, bar = order["quantity"] / _QUANTITY, bars.loc[exit_date]
    if fills[:1] != peer_fills[:1]:
        bar = bars.loc[entry_date]
        is_back_at_limit = entry_price == order.get("limit") and (entry_price - bar.close) * side >= 0
        is_skipped = "entry_stop" in order and is_back_at_limit and (bar.close - bar.open) * side >= 0
        return "backtrader ignores a close back at the limit" if is_skipped else None
    levels = [order[field] for field in ("stop", "take_profit") if field in order]
    if "trail" in order:
        levels.append(round(entry_price * (1 - side * order["trail"]), 5))
    if entry_date == exit_date and levels and exit_price in (*levels, bar.open):
        return "backtrader has no exit on the entry bar" if bar.low <= exit_price <= bar.high else None
    return None
