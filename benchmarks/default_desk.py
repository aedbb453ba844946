"""Time the default books on real prices, and check the span invariant at their full size.

    python benchmarks/default_desk.py DIRECTORY

DIRECTORY contains SPY.csv, GLD.csv, SLV.csv, USO.csv, DBC.csv and BTC-USD.csv, through 2025.
"""

import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w

from paperdesk.config.loading import read_preset

INSTRUMENT_KINDS = {
    "SPY": "equity",
    "GLD": "equity",
    "SLV": "equity",
    "USO": "equity",
    "DBC": "equity",
    "BTC-USD": "crypto",
}
TABLES = ("equity", "positions", "fills", "targets", "signals")


def main(data_directory: Path, directory: Path) -> None:
    def write_config(start: str) -> None:
        instruments = {
            name: {"kind": kind, "source": f"file:{data_directory / name}.csv"}
            for name, kind in INSTRUMENT_KINDS.items()
        }
        config = {
            "start": start,
            "instruments": instruments,
            "books": tomllib.loads(read_preset("default"))["books"],
        }
        (directory / "paperdesk.toml").write_text(tomli_w.dumps(config))

    def run_command(command: str, cache: str = "none") -> str:
        environment = os.environ | {"PAPERDESK_CACHE": str(directory / f"cache-{cache}")}
        arguments = [sys.executable, "-m", "paperdesk", *command.split()]
        if command != "demo":
            arguments += ["-c", "paperdesk.toml"]
        process = subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stderr)
        return process.stdout

    def time_commands(label: str, *commands: str, cache: str = "none") -> str:
        start_time = time.perf_counter()
        outputs = [run_command(command, cache) for command in commands]
        print(f"{label:<52}{time.perf_counter() - start_time:7.1f} s", flush=True)
        return outputs[-1]

    def assert_exports_equal(*states: str) -> None:
        for table in TABLES:
            if len({run_command(f"export {table} --state {state}") for state in states}) > 1:
                sys.exit(f"{table} differs between {', '.join(states)}")
        print(f"identical exports from {', '.join(states)}")

    write_config("2018-01-02")
    time_commands("replay 2018-2025, empty cache", "replay --end 2025-12-31 --state cold", cache="long")
    time_commands("replay 2018-2025, warm cache", "replay --end 2025-12-31 --state warm", cache="long")
    time_commands("verify 2018-2025", "verify --state cold")
    time_commands("export fills", "export fills --state cold")
    print(time_commands("status", "status --state cold"))
    assert_exports_equal("cold", "warm")
    time_commands("demo, empty cache", "demo", cache="demo")

    write_config("2019-12-02")
    for state, options in {"whole": "", "daily": "--span 1", "redis": "--bus redis"}.items():
        command = f"replay --end 2020-03-31 {options}"
        time_commands(command, f"{command} --state {state}", cache=state)
    end_dates = ("2019-12-02", "2019-12-31", "2020-01-01", "2020-02-15", "2020-03-12", "2020-03-31")
    time_commands(
        "run --once --until, six times",
        *(f"run --once --until {day} --state live" for day in end_dates),
        cache="live",
    )
    assert_exports_equal("whole", "daily", "redis", "live")
    print(run_command("verify --state live"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]).resolve(), Path(temporary_directory))
