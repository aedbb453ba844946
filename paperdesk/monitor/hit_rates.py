"""Directional accuracy of each signal, compared with the base rate of price increases."""

from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from paperdesk.ledger.queries import read_signal_values
from paperdesk.market.bars import Bars, merge_by_day
from paperdesk.monitor.snapshot import LedgerSnapshot
from paperdesk.signals.registry import MODEL_OUTPUTS


@dataclass(frozen=True)
class HitRate:
    """The field names are keys of `status --json`."""

    signal: str
    calls: int
    """The number of non-neutral predictions whose horizon has ended."""
    hit_rate: float
    base_rate: float
    """The fraction of those predictions after which the price rose."""


def evaluate_predictions(snapshot: LedgerSnapshot) -> dict[str, dict[str, Bars]]:
    """Return the columns `is_hit` and `is_up` by signal and instrument.

    There is one row for each non-neutral prediction since the start date whose horizon has ended, dated at
    the end of that horizon. Each prediction has the horizon that was configured on its day.
    """
    start_date = str(snapshot.settings.start)
    outcomes: dict[str, dict[str, Bars]] = {}
    for model, (signal, neutral_value) in MODEL_OUTPUTS.items():
        get_horizon = attrgetter(f"signals.{model}.horizon")
        predictions = read_signal_values(snapshot.ledger, signal, start_date, neutral_value)
        for instrument, values in predictions.items():
            history = snapshot.get_history(instrument)
            periods = [
                _compare_with_prices(values.take_rows(rows), neutral_value, history, horizon)
                for horizon, rows in snapshot.split_days(values.days, get_horizon)
            ]
            if instrument_outcomes := merge_by_day(periods):
                outcomes.setdefault(signal, {})[instrument] = instrument_outcomes
    return outcomes


def _compare_with_prices(predictions: Bars, neutral_value: float, history: Bars, horizon: int) -> Bars:
    rows = history.days.searchsorted(predictions.days)
    has_outcome = rows + horizon < len(history)
    rows = rows[has_outcome]
    is_up = history["index"][rows + horizon] > history["index"][rows]
    is_hit = is_up == (predictions["value"][has_outcome] > neutral_value)
    return Bars(history.days[rows + horizon], {"is_hit": is_hit, "is_up": is_up})


def summarize_outcomes(label: str, outcomes: Collection[Bars]) -> HitRate:
    is_hit = np.concatenate([rows["is_hit"] for rows in outcomes])
    is_up = np.concatenate([rows["is_up"] for rows in outcomes])
    return HitRate(label, len(is_hit), float(is_hit.mean()), float(is_up.mean()))


def compute_hit_rates(snapshot: LedgerSnapshot) -> list[HitRate]:
    """Return each signal's hit rate over all instruments. The result is cached per processed day."""

    def summarize_signals() -> list[HitRate]:
        return [
            summarize_outcomes(signal, outcomes.values())
            for signal, outcomes in evaluate_predictions(snapshot).items()
        ]

    return snapshot.compute_cached("hit rates", list[HitRate], summarize_signals)
