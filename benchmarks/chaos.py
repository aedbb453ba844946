"""Kill a live desk's processes at random times, and compare its ledger with an undisturbed run's.

    python -m benchmarks.chaos [KILLS [SEED]]

It also flushes Redis and submits jobs twice, while the consumer of docs/events.md follows the desk. The seed
determines the choices but not their timing. It needs Linux and a Redis server, and exits 1 if a check fails.
"""

import ctypes
import os
import random
import resource
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import redis

from paperdesk.engine.verify import verify_ledger
from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import MIN_DAY, format_day, to_day
from tests.bus.consumer import DocumentedConsumer, read_expected_lines
from tests.helpers import (
    SMALL_SIGNALS,
    generate_bars,
    read_exports,
    read_table,
    run_command,
    wait_until,
    write_config,
    write_instrument,
)

START, END = "1985-12-20", "2024-12-31"
STRATEGY = """\
from paperdesk import Strategy

class Counter(Strategy):
    def decide(self, view):
        view.state["days"] = view.state.get("days", 0) + 1
        return {"FUND": view.state["days"] % 7 / 10, "COIN": -0.1}
"""
KILL_WEIGHTS = {"daemon": 2, "worker": 2, "Redis": 3, "fitting process": 1, "strategy process": 3}
# The first match applies. The watchdog shells have the arguments of the processes that they watch.
ROLE_BY_COMMAND_PART = {
    "/bin/sh": None,
    "paperdesk.engine.strategy_worker": "strategy process",
    "paperdesk.bus.worker": "worker",
    "-server": "Redis",
    "LokyProcess": "fitting process",
}
PR_SET_CHILD_SUBREAPER = 36


def write_desk(directory: Path) -> None:
    fund = generate_bars(0, "1983-01-01", END).round(2)
    fund["dividends"] = (fund.index.day == 15) * (fund.close / 500).round(2)
    coin = generate_bars(1, "1985-06-01", END, weekends=True)[["close"]].round(2)
    (directory / "counter.py").write_text(STRATEGY)
    instruments = {
        "FUND": write_instrument(directory, "FUND", fund, prices="raw"),
        "COIN": write_instrument(directory, "COIN", coin, "crypto"),
    }
    books = {
        "trees": {"strategy": "trees", "instruments": ["FUND"], "rebalance_every": 1},
        "counter": {"strategy": "counter.py:Counter"},
    }
    write_config(
        directory, {"start": START, "instruments": instruments, "books": books, "signals": SMALL_SIGNALS}
    )


def get_role(process: psutil.Process) -> str | None:
    with suppress(psutil.Error):
        command = " ".join(process.cmdline())
        return next((role for part, role in ROLE_BY_COMMAND_PART.items() if part in command), None)
    return None


def reap_children(*excluded: psutil.Process) -> list[psutil.Process]:
    """Reap the exited children other than `excluded`, and return all remaining descendants."""
    for child in psutil.Process().children():
        if child not in excluded:
            os.waitpid(child.pid, os.WNOHANG)
    return psutil.Process().children(recursive=True)


class FaultInjector:
    def __init__(self, directory: Path, seed: int) -> None:
        self.directory = directory
        self.random = random.Random(seed)
        self.kill_counts = Counter[str]()
        self.flush_count = 0
        self.consumer = DocumentedConsumer(directory / "disturbed", directory / "fills.txt")
        self.start_daemon()

    def start_daemon(self, last_date: str = END) -> None:
        arguments = map(str, [self.directory, last_date, self.random.random()])
        self.daemon = psutil.Popen([sys.executable, "-m", "benchmarks.chaos_daemon", *arguments])

    def read_last_day(self, stage: str) -> int:
        if ledger := Ledger.open_if_exists(self.directory / "disturbed"):
            with ledger:
                return ledger.get_last_day(stage) or MIN_DAY
        return MIN_DAY

    def kill_random_process(self) -> None:
        """Usually wait for a commit first. The other kills occur during startup, fitting and recovery."""
        if self.random.random() < 0.6:
            previous_day = self.read_last_day("settled")
            wait_until(lambda: self.read_last_day("settled") > previous_day or self.daemon.poll() is not None)
            time.sleep(self.random.uniform(0, 0.3))
            if self.random.random() < 0.4:
                self.flush_redis()
        else:
            time.sleep(self.random.uniform(0, 2))
        assert self.daemon.poll() is None, f"the daemon exited with code {self.daemon.returncode}"
        processes = {get_role(child): child for child in self.daemon.children(recursive=True)}
        processes["daemon"] = self.daemon
        roles = [role for role in KILL_WEIGHTS if role in processes]
        (role,) = self.random.choices(roles, [KILL_WEIGHTS[role] for role in roles])
        with suppress(psutil.NoSuchProcess):
            processes[role].kill()
            self.kill_counts[role] += 1
        if role == "daemon":
            self.daemon.wait()
            self.start_daemon()
        reap_children(self.daemon, self.consumer.process)

    def flush_redis(self) -> None:
        for socket_path in self.directory.glob("tmp/*/redis.sock"):
            with suppress(redis.RedisError), redis.Redis.from_url(f"unix://{socket_path}") as client:
                client.flushall()
                self.flush_count += 1
                time.sleep(self.random.uniform(0, 0.2))

    def finish_run(self) -> str:
        """Restart the daemon, let it process 30 more days without faults, and return the last date."""
        self.daemon.kill()
        self.daemon.wait()
        last_date = format_day(max(self.read_last_day("sealed"), to_day(START)) + 30)
        self.start_daemon(last_date)
        assert self.daemon.wait() == 0
        return last_date

    def close(self) -> None:
        self.consumer.close()
        with suppress(psutil.NoSuchProcess):
            self.daemon.kill()


def main(kill_count: int, seed: int, directory: Path) -> bool:
    # Orphans become children of this process, so that it can count them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    (directory / "tmp").mkdir()
    os.environ |= {"TMPDIR": str(directory / "tmp"), "PAPERDESK_CACHE": str(directory / "cache")}
    os.environ.pop("PAPERDESK_REDIS_URL", None)
    write_desk(directory)
    with closing(FaultInjector(directory, seed)) as injector:
        while injector.kill_counts.total() < kill_count:
            injector.kill_random_process()
        last_date = injector.finish_run()
    with suppress(AssertionError):
        wait_until(lambda: not reap_children(), 30)
    leaked_processes = reap_children()
    leaked_files = list((directory / "tmp").iterdir())

    os.environ["PAPERDESK_CACHE"] = str(directory / "empty")
    disturbed = directory / "disturbed"
    reference = directory / "reference"
    run_command(
        "run", "--once", "--until", last_date, "-c", directory / "paperdesk.toml", "--state", reference
    )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    verification = verify_ledger(disturbed).partition("\n")[0]
    print(f"{kill_count} kills {dict(injector.kill_counts)}; {injector.flush_count} flushes; {verification}")
    print(f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU in child processes")
    expected_lines = read_expected_lines(reference)
    checks = {
        "the exports are byte-identical": read_exports(disturbed) == read_exports(reference),
        "the hashes of all days are equal": read_table(disturbed, "days").hash.equals(
            read_table(reference, "days").hash
        ),
        f"the events consumer saw all {len(expected_lines)} fills": injector.consumer.read_lines()
        == expected_lines,
        "no process is left": not leaked_processes,
        "no temporary file is left": not leaked_files,
    }
    for check, has_passed in checks.items():
        print("ok    " if has_passed else "FAILED", check)
    return all(checks.values())


if __name__ == "__main__":
    kill_count, seed = [*map(int, sys.argv[1:]), *(200, 0)[len(sys.argv) - 1 :]]
    with TemporaryDirectory() as temp_directory:
        sys.exit(not main(kill_count, seed, Path(temp_directory)))
