"""`paperdesk.sweep` and `paperdesk.audit`, for scripts and notebooks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import pandas as pd

from paperdesk.config.loading import ConfigLike, load_config
from paperdesk.engine.api import normalize_book_names, parse_optional_day
from paperdesk.research import audit as audits
from paperdesk.research import sweep as sweeps
from paperdesk.research.grid import Grid


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    trials: pd.DataFrame
    """The rows of `results.csv`, by rank."""
    equity: pd.DataFrame
    """Daily equity, with trial column per rank."""
    counted: int
    luckiest_sharpe: float
    overfitting: float | None
    failures: list[str]

    def __repr__(self) -> str:
        return "\n".join([repr(self.trials), *self.failures])


def sweep(
    config: ConfigLike,
    grid: Grid,
    *,
    start: date | str | None = None,
    end: date | str | None = None,
    books: Sequence[str] | str = (),
    state: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    dask: str | None = None,
) -> Sweep:
    """Replay every combination in `grid`, which maps dotted keys to lists of values, and rank the trials."""
    loaded_config = load_config(config)
    options = sweeps.SweepOptions(
        parse_optional_day(start), parse_optional_day(end), normalize_book_names(books), workers, dask
    )
    output_directory = Path(state or loaded_config.directory / sweeps.DEFAULT_DIRECTORY_NAME)
    result = sweeps.run_sweep(loaded_config, grid, output_directory, options)
    ranking = result.ranking
    rows = [
        {"book": trial.point.book} | {key: trial.point.choices.get(key) for key in grid} | trial.metrics
        for trial in ranking.trials
    ]
    ranks = pd.RangeIndex(1, len(rows) + 1, name="rank")
    equity_curves = {
        rank: pd.Series(trial.result.daily["equity"], trial.result.daily.days.astype("datetime64[D]"))
        for rank, trial in zip(ranks, ranking.trials, strict=True)
    }
    return Sweep(
        pd.DataFrame(rows, ranks),
        pd.DataFrame(equity_curves, columns=ranks).rename_axis("date"),
        ranking.stored_trial_count,
        ranking.expected_max_sharpe,
        ranking.overfitting_probability,
        result.failures,
    )


def audit(
    config: ConfigLike = None,
    *,
    start: date | str | None = None,
    end: date | str | None = None,
    books: Sequence[str] | str = (),
) -> dict[str, audits.Verdict]:
    """Check each book's strategy for look-ahead and non-determinism. A fault is returned, not raised."""
    verdicts = audits.audit_books(
        load_config(config), parse_optional_day(start), parse_optional_day(end), normalize_book_names(books)
    )
    return {verdict.book: verdict for verdict in verdicts}
