"""`paperdesk.replay`, for scripts and notebooks."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd
lazy from plotly import graph_objects

from paperdesk.analytics.equity import EquityCurve
from paperdesk.config.loading import ConfigLike, load_config
from paperdesk.engine.replay import ReplayOptions, run_replay
from paperdesk.errors import InputError
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.export import read_frame
from paperdesk.ledger.performance import read_book_performances
from paperdesk.ledger.queries import read_daily_equity
from paperdesk.market.calendar import Day, to_day


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """`summary` has a row of metrics per book. The other frames have the columns of `paperdesk export`."""

    summary: pd.DataFrame
    equity: pd.DataFrame
    positions: pd.DataFrame
    fills: pd.DataFrame
    targets: pd.DataFrame
    signals: pd.DataFrame
    cuts: pd.DataFrame
    alerts: pd.DataFrame
    _ledger_image: bytes
    """The serialized ledger, from which the remaining frames are read on first access."""

    @cached_property
    def trades(self) -> pd.DataFrame:
        return self._read_frame("trades")

    @cached_property
    def notes(self) -> pd.DataFrame:
        return self._read_frame("notes")

    def plot(self) -> graph_objects.Figure:
        """Return a Plotly figure of the time-weighted growth of one unit in each book."""
        figure = graph_objects.Figure(layout={"yaxis_title": "Growth of 1", "showlegend": True})
        with Ledger.deserialize(self._ledger_image) as ledger:
            for book, settings in read_settings(ledger).books.items():
                curve = EquityCurve.from_daily_equity(read_daily_equity(ledger, book), settings.cash)
                dates = curve.days.astype("datetime64[D]")
                figure.add_scatter(x=dates, y=1 + curve.compute_total_returns(), name=book, mode="lines")
        return figure

    def _repr_html_(self) -> str:
        return self.summary.to_html(na_rep="", float_format="{:,.4f}".format)

    def _read_frame(self, table: str) -> pd.DataFrame:
        with Ledger.deserialize(self._ledger_image) as ledger:
            return read_frame(ledger, table)

    def __repr__(self) -> str:
        return repr(self.summary)


def replay(
    config: ConfigLike = None,
    *,
    start: date | str | None = None,
    end: date | str | None = None,
    books: Sequence[str] | str = (),
    state: str | os.PathLike[str] | None = None,
    span: int | None = None,
    bus: Literal["local", "redis"] = "local",
) -> Results:
    """Run history through the daemon's pipeline.

    `config` is the path of a TOML file, or a dict shaped like one. The ledger is saved only if `state`
    names a new directory for it. `span` is the maximum number of days per transaction. Raises
    `PaperdeskError` with a message for the user.
    """
    if span is not None and span < 1:
        raise InputError(f"span should be at least 1, not {span}")
    if bus not in ("local", "redis"):
        raise InputError(f'bus should be "local" or "redis", not {bus!r}')
    options = ReplayOptions(
        parse_optional_day(start), parse_optional_day(end), normalize_book_names(books), span, bus
    )
    with run_replay(load_config(config), options, Path(state) if state else None) as ledger:
        metrics = {book: asdict(performance) for book, performance in read_book_performances(ledger).items()}
        summary = pd.DataFrame.from_dict(metrics, orient="index", dtype=float).rename_axis("book")
        frames = {field.name: read_frame(ledger, field.name) for field in fields(Results)[1:-1]}
        return Results(summary, **frames, _ledger_image=ledger.serialize())


def parse_optional_day(value: date | str | None) -> Day | None:
    try:
        return None if value is None else to_day(value)
    except ValueError:
        raise InputError(f"{value!r} is not a date such as 2018-01-02") from None


def normalize_book_names(books: Sequence[str] | str) -> Sequence[str]:
    return [books] if isinstance(books, str) else books
