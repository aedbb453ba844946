"""Replay of an equal-weight book, rebalanced daily at 10 bp, with its ledger written to disk."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.harness import Measurement, assert_results_agree, run_peer
from benchmarks.model_free.desks import (
    EQUAL_WEIGHT_BOOK,
    NONBINDING_RISK_LIMITS,
    PostFetchTimer,
    generate_random_walks,
    measure_command,
    write_config,
)
from paperdesk.config.loading import load_config
from paperdesk.engine.replay import ReplayOptions, run_replay
from paperdesk.ledger.queries import read_daily_equity
from paperdesk.research.replays import filter_logs_below

_PEERS_DIRECTORY = Path(__file__).with_name("peers")
_WORK = "Replay, 36 instruments, 2,520 days"
# Each program scales down a day's last buys differently when costs leave too little cash.
_TOLERANCE = 1e-3


def _measure_replay(
    directory: Path, lot: int, bus: str = "local", risk: dict = NONBINDING_RISK_LIMITS
) -> tuple[float, list[float]]:
    """Return the seconds and the daily equity. Like the peers, it decides and fills at the same close."""
    frames = {name: frame[["close"]] for name, frame in generate_random_walks(36, 2520).items()}
    pd.DataFrame({name: frame.close for name, frame in frames.items()}).to_csv(directory / "closes.csv")
    config = load_config(
        write_config(directory, frames, {"main": EQUAL_WEIGHT_BOOK | {"fill": "close", "risk": risk}}, lot)
    )
    seconds = []
    # The minimum excludes the first run, which pays for lazy imports.
    for _ in range(3):
        timer = PostFetchTimer()
        with (
            filter_logs_below(logging.ERROR),
            run_replay(config, ReplayOptions(bus=bus), directory / "state", timer) as ledger,
        ):
            equity = read_daily_equity(ledger, "main")["equity"].tolist()
        seconds.append(timer.seconds)
        shutil.rmtree(directory / "state")
    return min(seconds), equity


def compare_with_bt(directory: Path) -> Iterator[Measurement]:
    """Time whole and fractional shares separately, since bt takes twice as long on fractional ones."""
    scenarios = {
        "": ({}, 10),
        ", `--bus redis`": ({"bus": "redis"}, 3),
        ", risk rules off": ({"risk": {"enabled": False}}, None),
    }
    for lot, lot_label in ((1, "whole shares"), (0, "fractional shares")):
        results = {
            label: _measure_replay(directory, lot, **options)
            for label, (options, _) in scenarios.items()
            if lot or not label
        }
        peer_result = run_peer(_PEERS_DIRECTORY / "with_bt.py", directory / "closes.csv", lot)
        for label, (seconds, equity) in results.items():
            assert_results_agree("bt", equity, peer_result["equity"], _TOLERANCE)
            work, times = f"{_WORK}, {lot_label}{label}", scenarios[label][1]
            yield Measurement(work, seconds, peer="bt", peer_value=peer_result["seconds"], times=times)


def compare_with_other_peers(directory: Path) -> Iterator[Measurement]:
    seconds, equity = _measure_replay(directory, 0)
    for name in ("backtrader", "vectorbt"):
        peer_result = run_peer(_PEERS_DIRECTORY / f"with_{name}.py", directory / "closes.csv")
        assert_results_agree(name, equity, peer_result["equity"], _TOLERANCE)
        yield Measurement(
            f"{_WORK}, fractional shares", seconds, peer=name, peer_value=peer_result["seconds"]
        )


def measure_scaling(directory: Path) -> Iterator[Measurement]:
    """Time `replay` with the default risk rules. Growth ratios exclude startup time."""

    def measure_size(instrument_count: int, day_count: int):
        config_directory = write_config(
            directory / "desk",
            generate_random_walks(instrument_count, day_count),
            {"main": EQUAL_WEIGHT_BOOK},
            lot=0,
        ).parent
        try:
            return measure_command(config_directory, "replay --state state")
        finally:
            shutil.rmtree(config_directory)

    startup_seconds = min(measure_size(2, 5).seconds for _ in range(2))
    largest = measure_size(500, 5040)
    yield Measurement("`replay`, 2 instruments, 5 days", startup_seconds)
    yield Measurement("`replay`, 500 instruments, 20 years", largest.seconds, under=30)
    yield Measurement("Its peak memory", largest.gigabytes, "GB", under=2)
    for dimension, size in (("instruments", (50, 5040)), ("days", (500, 504))):
        growth = (largest.seconds - startup_seconds) / (measure_size(*size).seconds - startup_seconds)
        yield Measurement(f"Its time over that of a tenth of the {dimension}", growth, "", under=11)
