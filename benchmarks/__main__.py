"""Run benchmarks and print a Markdown table. Exit with 1 if any fails or misses its target."""

import argparse
import importlib
import os
import pkgutil
import platform
import sys
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.harness import BenchmarkSkipped, Measurement


def main() -> int:
    groups = {
        module.name: importlib.import_module(f"benchmarks.{module.name}").ROWS
        for module in pkgutil.iter_modules([str(Path(__file__).parent)])
        if module.ispkg
    }
    benchmarks = {name: benchmark for group in groups.values() for name, benchmark in group.items()}
    available_names = "; ".join(f"{name} ({', '.join(group)})" for name, group in groups.items())
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="ROW", help=f"rows or groups, all by default: {available_names}"
    )
    selected_names = [
        benchmark for name in parser.parse_args().names or groups for benchmark in groups.get(name, [name])
    ]
    if unknown_names := [name for name in selected_names if name not in benchmarks]:
        parser.error(f"unknown row {unknown_names[0]!r}; choose from: {available_names}")

    print(
        f"{_describe_machine()}\n\n| Work | paperdesk | Peer | Ratio | Target |\n|---|---|---|---|---|",
        flush=True,
    )
    has_passed = True
    for name in selected_names:
        with TemporaryDirectory() as directory:
            os.environ["PAPERDESK_CACHE"] = str(Path(directory) / ".cache")
            try:
                for measurement in benchmarks[name](Path(directory)):
                    print(_format_row(measurement), flush=True)
                    has_passed &= not measurement.is_target_missed
            except BenchmarkSkipped as reason:
                print(f"| {name} | skipped: {reason} | | | |", flush=True)
            except Exception:
                traceback.print_exc()
                print(f"| {name} | **failed** | | | |", flush=True)
                has_passed = False
    return 0 if has_passed else 1


def _describe_machine() -> str:
    cpu_info_path = Path("/proc/cpuinfo")
    lines = cpu_info_path.read_text().splitlines() if cpu_info_path.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return (
        f"{os.cpu_count()} cores of {next(names, platform.processor())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB, {platform.system()}, "
        f"Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}"
    )


def _format_row(measurement: Measurement) -> str:
    def format_amount(value: float) -> str:
        return f"{float(f'{value:.3g}'):,g} {measurement.unit}".strip()

    peer = ratio = target = ""
    if measurement.peer_value is not None:
        peer = f"{measurement.peer} {format_amount(measurement.peer_value)}"
        ratio = f"{float(f'{measurement.peer_value / measurement.value:.3g}'):,g}\N{MULTIPLICATION SIGN}"
    if measurement.times:
        target = f"{measurement.times:g}\N{MULTIPLICATION SIGN}"
    elif measurement.under is not None:
        target = f"under {format_amount(measurement.under)}"
    if measurement.is_target_missed:
        target += ", **missed**"
    return f"| {measurement.work} | {format_amount(measurement.value)} | {peer} | {ratio} | {target} |"


if __name__ == "__main__":
    sys.exit(main())
