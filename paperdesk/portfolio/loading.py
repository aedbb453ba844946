"""The built-in strategies by name, and building a strategy from its class and a book's `params`."""

import re
import traceback
from typing import Any, cast, get_args

from paperdesk.config.base import format_unknown_name
from paperdesk.errors import InputError
from paperdesk.market.calendar import RebalancePeriod
from paperdesk.portfolio.strategies.art_drl import ArtDrl
from paperdesk.portfolio.strategies.baselines import BuyAndHold, EqualWeight, Fixed, InverseVolatility, Trees
from paperdesk.portfolio.strategies.book_agents import Nepo, SingleAgent
from paperdesk.portfolio.strategies.online import ExponentialGradient, Universal
from paperdesk.portfolio.strategies.reversion import Anticor, Mamr, Olmar, Pamr
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.view import TradingParameters
from paperdesk.signals.registry import MODEL_BY_SIGNAL

BUILT_IN_STRATEGIES: frozendict[str, type[Strategy]] = frozendict(
    {
        "anticor": Anticor,
        "art-drl": ArtDrl,
        "buy-and-hold": BuyAndHold,
        "crp": EqualWeight,
        "eg": ExponentialGradient,
        "equal-weight": EqualWeight,
        "fixed": Fixed,
        "inverse-volatility": InverseVolatility,
        "mamr": Mamr,
        "nepo": Nepo,
        "olmar": Olmar,
        "pamr": Pamr,
        "single-agent": SingleAgent,
        "trees": Trees,
        "up": Universal,
    }
)


def get_strategy_path(setting: str) -> str | None:
    """Return the path in a `file.py:Class` setting, or None for a built-in strategy."""
    return setting.rpartition(":")[0] or None


def get_built_in_class(setting: str, book: str) -> type[Strategy]:
    if setting in BUILT_IN_STRATEGIES:
        return BUILT_IN_STRATEGIES[setting]
    if setting.endswith(".py"):
        raise InputError(f'books.{book}.strategy: name the class too, as in "{setting}:MyStrategy"')
    raise InputError(
        f"books.{book}.strategy: {format_unknown_name('strategy', setting, BUILT_IN_STRATEGIES)}"
    )


def get_rebalance_rule(strategy: Strategy, setting: str) -> int | RebalancePeriod:
    """Return the strategy's `rebalance`, or else its `rebalance_every`. Raise `InputError` if invalid."""
    period: Any = getattr(strategy, "rebalance", None)
    periods = get_args(RebalancePeriod)
    if isinstance(period, str) and period in periods:
        return cast(RebalancePeriod, period)
    if period is not None and not callable(period) and "rebalance" not in type(strategy).model_fields:
        raise InputError(f"{setting}: rebalance should be one of {', '.join(periods)}, not {period!r}")
    if not isinstance(interval := strategy.rebalance_every, int) or interval < 1:
        raise InputError(f"{setting}: rebalance_every should be a whole number from 1, not {interval!r}")
    return int(interval)


def build_strategy(
    strategy_class: type[Strategy],
    setting: str,
    params: dict[str, Any],
    parameters: TradingParameters,
    book: str,
) -> Strategy:
    """Return an instance with the book's `params`. Raises `InputError` if they or the class are invalid."""
    try:
        strategy = strategy_class.from_table(params, f"books.{book}.params")
        for signal in strategy.signals:
            if signal not in MODEL_BY_SIGNAL:
                reason = format_unknown_name("signal", signal, MODEL_BY_SIGNAL)
                raise InputError(f"{setting}: signals: {reason}")
        get_rebalance_rule(strategy, setting)
        strategy.validate_parameters(parameters)
    except InputError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, ValueError) else describe_exception(error, setting)
        raise InputError(f"books.{book}.params: {reason}") from None
    return strategy


def describe_exception(error: BaseException, setting: str) -> str:
    """Return `error` as one line of valid Unicode, with its line number in the user's file."""
    path = get_strategy_path(setting)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    location = f"{path}, line {lines[-1]}: " if lines else ""
    message = str(error).partition("\n")[0].encode(errors="backslashreplace").decode()
    if "frozen_instance" in str(error):
        return f"{location}a strategy cannot set attributes on itself; keep that value in view.state"
    if match := re.match(r"A non-annotated attribute was detected: `(\w+)", message):
        return f"{location}give `{match[1]}` a type, as in `lookback: int = 60`, to make it a parameter"
    return f"{location}{type(error).__name__}: {message}"
