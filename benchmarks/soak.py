"""Run the default desk for a simulated year with seeded faults, and check its bars, alerts and memory.

    python -m benchmarks.soak [DAYS [SEED]]

Prices are synthetic and served on loopback. It needs Linux and a Redis server, and exits 1 if a check fails.
"""

import datetime as dt
import resource
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.helpers import read_table
from tests.monitor import soak_checks
from tests.monitor.soak_helpers import MemorySample, SoakRun, start_soak
from tests.monitor.soak_market import generate_faults

START_DATE = dt.date(2030, 1, 7)
REPORT_INTERVAL_DAYS = 30
SAMPLE_INTERVAL_SECONDS = 1.0
MAX_PSS_MEGABYTES = 1000


def sample_memory(soak: SoakRun, stop_event: threading.Event) -> list[MemorySample]:
    """Return samples of the process tree's memory, taken until `stop_event` is set."""
    samples = []
    while not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
        samples.append(soak.measure_memory())
    return samples


def list_excessive_peaks(samples: list[MemorySample], is_fitting: bool) -> list[MemorySample]:
    """Print the peak of the samples with that `is_fitting`, and return it if it exceeds the limit."""
    peak = max(sample for sample in samples if sample.is_fitting == is_fitting)
    print(f"peak {'during' if is_fitting else 'between'} fits: PSS {peak.pss:.0f} MB, RSS {peak.rss:.0f} MB")
    return [peak] if peak.pss >= MAX_PSS_MEGABYTES else []


def run_cycles(soak: SoakRun, day_count: int) -> None:
    """Run until the day `day_count` is processed, and load every dashboard page once a month."""
    next_report_day = 1
    while (elapsed_days := (soak.run_next_cycle().date() - START_DATE).days) <= day_count:
        if elapsed_days >= next_report_day and soak.market.fault is None:
            next_report_day += REPORT_INTERVAL_DAYS
            statuses = soak.get_page_statuses()
            assert set(statuses) == {200}, f"the dashboard returned {statuses} on day {elapsed_days}"
            print(f"day {elapsed_days}: {soak.measure_memory().pss:.0f} MB of PSS", flush=True)


def run_benchmark(directory: Path, day_count: int = 365, seed: int = 0) -> bool:
    faults = generate_faults(seed, START_DATE, day_count)
    stop_event = threading.Event()
    with start_soak(directory, START_DATE, day_count, True, faults) as soak, ThreadPoolExecutor() as executor:
        samples_future = executor.submit(sample_memory, soak, stop_event)
        try:
            run_cycles(soak, day_count)
        finally:
            stop_event.set()
    samples = samples_future.result()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{soak.cycle_count} cycles; {usage.ru_utime + usage.ru_stime:.0f} s of CPU in child processes")
    print(f"{len(soak_checks.read_bars(soak))} bars")
    print("days", dict(Counter(read_table(soak.state, "days").label)))
    print("faults", dict(Counter(fault.kind for fault in faults)))
    print("delivered alerts", dict(Counter(kind for _, kind in soak.delivered_kinds)))
    violations_by_check = {
        "no wrong bar is stored": soak_checks.list_wrong_bars(soak),
        "no bar is lost": soak_checks.list_lost_bars(soak),
        "each outage has one alert and one clearing": soak_checks.list_miscounted_faults(soak),
        "no other day has an operational alert": soak_checks.list_false_alerts(soak),
        f"PSS is under {MAX_PSS_MEGABYTES} MB between fits": list_excessive_peaks(samples, is_fitting=False),
        f"PSS is under {MAX_PSS_MEGABYTES} MB during fits": list_excessive_peaks(samples, is_fitting=True),
    }
    for check, violations in violations_by_check.items():
        print(
            "FAILED" if violations else "ok    ", check, *violations[:20], sep="\n    " if violations else " "
        )
    return not any(violations_by_check.values())


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        sys.exit(not run_benchmark(Path(temporary_directory), *map(int, sys.argv[1:])))
