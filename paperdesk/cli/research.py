"""Commands that run over history."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal
lazy import logging
lazy from importlib import import_module

import typer
lazy from rich.console import Console
lazy from rich.table import Column, Table

from paperdesk.cli.inspect import print_replay_status
from paperdesk.cli.options import (
    ConfigFile,
    NewState,
    create_date_option,
    get_sibling_path,
    show_progress_bar,
    to_optional_day,
)
from paperdesk.errors import InputError, PaperdeskError
lazy from paperdesk.config.loading import load_config
lazy from paperdesk.engine.replay import ReplayOptions, run_replay
lazy from paperdesk.market.calendar import format_day
lazy from paperdesk.research import audit as audits
lazy from paperdesk.research import sweep as sweeps
lazy from paperdesk.research.grid import format_value, parse_grid
lazy from paperdesk.research.papers.output import write_findings
lazy from paperdesk.research.papers.study import Study
lazy from paperdesk.research.sweep import SweepResult

app = typer.Typer()

Start = Annotated[datetime | None, create_date_option("Default: `start`, else five years before the end.")]
End = Annotated[datetime | None, create_date_option("Default: the last finished bar.")]
Books = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this book; may be repeated.")]

_MAX_ROWS = 40
_MAX_FAILURES = 5
_COLUMNS = frozendict(
    {
        "yearly_return": ("a year", "+.1%"),
        "sharpe": ("Sharpe", ".2f"),
        "max_drawdown": ("drawdown", ".1%"),
        "turnover": ("turnover", ".1f"),
        "yearly_costs": ("costs/yr", ".2%"),
        "deflated_sharpe": ("deflated", ".3f"),
    }
)


@app.command()
def replay(
    start: Start = None,
    end: End = None,
    book: Books = None,
    from_state: Annotated[
        Path | None, typer.Option("--from", metavar="STATE", help="Replay a ledger's stored inputs.")
    ] = None,
    span: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Process at most N days at a time.")
    ] = None,
    bus: Annotated[Literal["local", "redis"], typer.Option(help="Where model jobs run.")] = "local",
    config: ConfigFile = None,
    state: NewState = None,
) -> None:
    """Run history through the same stages as the daemon."""
    options = ReplayOptions(to_optional_day(start), to_optional_day(end), book or (), span, bus, from_state)
    state = state or get_sibling_path(config, "replays") / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
    with show_progress_bar() as progress, run_replay(load_config(config), options, state, progress):
        pass
    print_replay_status(state)
    print(f"\nThe ledger is in {state}")


@app.command()
def reproduce(
    paper: Annotated[Literal["nepo", "art-drl", "trees", "mamr"], typer.Argument()],
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read prices from files here, not from Yahoo.")
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Use the paper's sizes, which can take hours.")
    ] = False,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="For tables and charts. Default: reproductions/PAPER."),
    ] = None,
    config: Annotated[Path | None, typer.Option("--config", "-c", hidden=True)] = None,
    state: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Compare a paper's results with a reproduction. It runs both the paper's protocol and a causal one."""
    if config:
        raise InputError(
            "a reproduction uses its paper's preset; `init --preset NAME` writes an editable copy"
        )
    output_directory = output_directory or state or Path("reproductions", paper)
    output_directory.mkdir(parents=True, exist_ok=True)
    # The reproduction's replays would log years of past alerts.
    logging.getLogger("paperdesk").setLevel(logging.ERROR)
    with show_progress_bar() as progress:
        study = Study(data, full, progress)
        findings = import_module(f"paperdesk.research.papers.{paper.replace('-', '_')}").reproduce(study)
    print(write_findings(paper, findings, output_directory))
    print(f"\nAll tables and charts are in {output_directory / 'index.html'}")


@app.command()
def audit(start: Start = None, end: End = None, book: Books = None, config: ConfigFile = None) -> None:
    """Check strategies for look-ahead. It also detects nondeterministic decisions."""
    with show_progress_bar() as progress:
        verdicts = audits.audit_books(
            load_config(config), to_optional_day(start), to_optional_day(end), book or (), progress
        )
    print(*verdicts, sep="\n")
    if failed_books := [verdict.book for verdict in verdicts if verdict.fault]:
        raise PaperdeskError(f"the audit did not pass {', '.join(failed_books)}")


@app.command()
def sweep(
    grid: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE,VALUE", help="Such as params.lookback=20,60 seed=0,1,2"),
    ] = None,
    start: Start = None,
    end: End = None,
    book: Books = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Default: one for each core.")] = None,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler.")] = None,
    config: ConfigFile = None,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The sweep's directory. Default: paperdesk-sweep, beside the configuration."
        ),
    ] = None,
) -> None:
    """Replay a grid of settings, and rank the trials. Ranks use the deflated Sharpe ratio."""
    sweep_directory = state or get_sibling_path(config, sweeps.DEFAULT_DIRECTORY_NAME)
    axes = parse_grid(grid or [])
    options = sweeps.SweepOptions(to_optional_day(start), to_optional_day(end), book or (), workers, dask)
    with show_progress_bar() as progress:
        result = sweeps.run_sweep(load_config(config), axes, sweep_directory, options, progress)
    if result.ranking.trials:
        _print_ranking(result, list(axes))
        print(f"The results are in {sweep_directory / sweeps.RESULTS_FILE_NAME}")
    if result.failures:
        raise PaperdeskError(
            "\n".join([f"{len(result.failures)} trial(s) failed:", *result.failures[:_MAX_FAILURES]])
        )


def _print_ranking(result: SweepResult, keys: list[str]) -> None:
    ranking = result.ranking
    trial_count = len(ranking.trials)
    text_columns = [Column(title, overflow="fold") for title in ("book", *keys)]
    metric_columns = [Column(title, justify="right", no_wrap=True) for title, _ in _COLUMNS.values()]
    table = Table(*text_columns, *metric_columns, box=None, pad_edge=False)
    for trial in ranking.trials[:_MAX_ROWS]:
        choices = [
            format_value(trial.point.choices[key]) if key in trial.point.choices else "" for key in keys
        ]
        metrics = [(trial.metrics[name], spec) for name, (_, spec) in _COLUMNS.items()]
        table.add_row(
            trial.point.book,
            *choices,
            *("-" if value is None else format(value, spec) for value, spec in metrics),
        )
    print(
        f"{trial_count} trial(s) from {format_day(result.days.first)} to {format_day(result.days.last)}: "
        f"{trial_count - result.reused_trial_count} run now, with {result.fit_count} new fit(s)\n"
    )
    # Names and values are users' text, so nothing is read as markup.
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 400).print(
        table
    )
    if trial_count > _MAX_ROWS:
        print(f"and {trial_count - _MAX_ROWS} more")
    print(
        f"\nWithout skill, the best of the directory's {ranking.stored_trial_count} trial(s) "
        f"would show a Sharpe ratio of {ranking.expected_max_sharpe:.2f}.\n"
        "`deflated` is the probability that a trial's true Sharpe ratio is higher."
    )
    if ranking.overfitting_probability is not None:
        print(f"Probability of backtest overfitting: {ranking.overfitting_probability:.0%}")
    if any(
        book.fill == "close"
        for trial in ranking.trials
        for book in trial.point.config.settings.books.values()
    ):
        print('Trials with fill = "close" fill at the close that they decide on, which no real order can')
