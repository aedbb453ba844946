"""Compiled kernels, each compared with its usual library. Timings exclude JIT compilation."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import loky
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.cuda import INSTRUMENT_COUNT, YEAR_COUNT, compare_with_cpu
from benchmarks.harness import (
    BenchmarkSkipped,
    Measurement,
    assert_results_agree,
    get_data_path,
    measure_seconds,
    run_peer,
)
from benchmarks.synthetic import generate_cyclic_bars
from paperdesk.config import models
from paperdesk.portfolio.strategies.reversion import Olmar, Pamr
from paperdesk.research.papers.mamr import compute_online_weights, read_relatives
from paperdesk.signals import vmd
from paperdesk.signals.forest import Forest, export_classifier
from paperdesk.signals.forest_inference import predict_up_probability

PEER_DIRECTORY = Path(__file__).parent / "peers"


def measure_vmd(directory: Path) -> Iterator[Measurement]:
    random_walk = np.random.default_rng(0).normal(size=2520 + 255).cumsum()
    windows = sliding_window_view(random_walk, 256) - random_walk[255:, None]
    np.save(directory / "windows.npy", sample := windows[::63])
    peer_result = run_peer(
        PEER_DIRECTORY / "with_vmdpy.py", directory / "windows.npy", 11, vmd.ALPHA, vmd.TOLERANCE
    )
    seconds, modes = measure_seconds(partial(vmd.decompose_windows, sample, 11), runs=5)
    # vmdpy adds a tone at the Nyquist frequency, where a mirrored signal has no energy.
    scale = np.ptp(sample, axis=1)[:, None, None]
    assert_results_agree("vmdpy", modes / scale, peer_result["modes"] / scale, atol=5e-3)
    to_milliseconds_per_window = 1000 / len(sample)
    work = "VMD of a window, 256 points, 11 modes"
    yield Measurement(
        work,
        seconds * to_milliseconds_per_window,
        "ms",
        peer="vmdpy",
        peer_value=peer_result["seconds"] * to_milliseconds_per_window,
        times=100,
    )

    core_count = loky.cpu_count()
    (serial_seconds, serial_modes), (parallel_seconds, parallel_modes) = (
        measure_seconds(partial(vmd.decompose_windows, windows, 11, 14, thread_count), runs=3)
        for thread_count in (1, core_count)
    )
    assert_results_agree("one core", parallel_modes, serial_modes)
    work = f"VMD of {len(windows):,} windows on {core_count} cores"
    yield Measurement(
        work, parallel_seconds, peer="one core", peer_value=serial_seconds, times=0.8 * core_count
    )


def measure_online_strategies(directory: Path) -> Iterator[Measurement]:
    relatives = read_relatives(get_data_path("olps"), "nyse_o")
    np.save(directory / "relatives.npy", relatives)
    peer_results = run_peer(PEER_DIRECTORY / "with_universal.py", directory / "relatives.npy")
    for name, strategy in {"OLMAR": Olmar(), "PAMR": Pamr()}.items():
        seconds, weights = measure_seconds(partial(compute_online_weights, strategy, relatives), runs=5)
        # In its first days the peer's OLMAR predicts from prices where the authors' takes relatives.
        assert_results_agree(
            "universal-portfolios", weights[20:], peer_results[name]["weights"][20:], atol=1e-6
        )
        peer_milliseconds = peer_results[name]["seconds"] * 1000
        yield Measurement(
            f"{name} weights on NYSE(O)",
            seconds * 1000,
            "ms",
            peer="universal-portfolios",
            peer_value=peer_milliseconds,
            times=50,
        )


def measure_forest(directory: Path) -> Iterator[Measurement]:
    """The trees are fully grown, as in Sadorsky's paper. The peer is the installed scikit-learn."""
    model = Forest(models.ForestSettings(trees=500, depth=64, min_leaf=1))
    features, labels = model.build_samples(generate_cyclic_bars(0, 5519))
    classifier = model.create_classifier(0).fit(features[:2780], labels[:2780])
    weights = export_classifier(classifier)
    for count, times in ((1, 20), (252, 1), (2520, 1)):
        rows = features[-count:]
        seconds, actual = measure_seconds(
            partial(predict_up_probability, weights, rows, torch.device("cpu")), runs=9
        )
        peer_seconds, peer_result = measure_seconds(partial(classifier.predict_proba, rows), runs=9)
        assert_results_agree("scikit-learn", actual, peer_result[:, 1], atol=1e-7)
        work = f"{'One row' if count == 1 else f'{count:,} rows'} through a 500-tree forest"
        yield Measurement(
            work, seconds * 1000, "ms", peer="scikit-learn", peer_value=peer_seconds * 1000, times=times
        )


def measure_cuda_signals(directory: Path) -> Iterator[Measurement]:
    if not torch.cuda.is_available():
        raise BenchmarkSkipped("torch finds no CUDA device")
    comparisons = compare_with_cpu("cuda", INSTRUMENT_COUNT, YEAR_COUNT)
    yield Measurement(
        f"Signals of {INSTRUMENT_COUNT} instruments, {YEAR_COUNT} years, on cuda",
        sum(row.device_seconds for row in comparisons),
        peer=f"{torch.get_num_threads()} cores",
        peer_value=sum(row.cpu_seconds for row in comparisons),
        times=20,
    )
