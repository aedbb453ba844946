"""Commands that create and check a configuration."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from paperdesk.cli.options import ConfigFile, show_progress_bar
lazy from paperdesk.config.loading import DEFAULT_CONFIG_FILE, get_preset_notes, load_config, write_starter
lazy from paperdesk.daemon.check import check_sources

app = typer.Typer()

_MAX_NOTES_SHOWN = 10


@app.command()
def init(
    preset: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="default or petroleum, or a paper's: art-drl, mamr, nepo or trees."
        ),
    ] = "default",
    strategy: Annotated[
        bool, typer.Option("--strategy", help="Also write strategy.py, and a book for it.")
    ] = False,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", metavar="FILE", help="Default: ./paperdesk.toml.")
    ] = None,
    state: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Write a commented paperdesk.toml."""
    for path in write_starter(config or DEFAULT_CONFIG_FILE, preset, strategy):
        print(f"wrote {path}")
    for note in get_preset_notes(preset):
        print(note)


@app.command()
def check(config: ConfigFile = None, state: Annotated[Path | None, typer.Option(hidden=True)] = None) -> None:
    """Validate the configuration and every source. Shows their ranges, gaps and suspect bars."""
    with show_progress_bar() as progress:
        surveys, errors = check_sources(load_config(config), datetime.now(UTC), progress)
    width = max((len(survey.name) for survey in surveys), default=0)
    for survey in surveys:
        counts = {"bar": survey.bar_count, "dividend": survey.dividend_count, "split": survey.split_count}
        summary_parts = [_format_count(count, noun) for noun, count in counts.items() if count]
        summary_parts += [
            _format_count(len(survey.gaps), "gap"),
            _format_count(len(survey.suspects), "suspect bar"),
        ]
        print(f"{survey.name:{width}}  {survey.first_date} to {survey.last_date}  {', '.join(summary_parts)}")
        for noun, notes in (("gap", survey.gaps), ("suspect", survey.suspects)):
            for note in notes[:_MAX_NOTES_SHOWN]:
                print(f"  {noun} {note}")
            if notes[_MAX_NOTES_SHOWN:]:
                print(f"  and {len(notes) - _MAX_NOTES_SHOWN:,} more")
    if errors:
        most_severe_error = max(errors, key=lambda error: error.exit_code)
        raise type(most_severe_error)("\n".join(map(str, errors)))


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
