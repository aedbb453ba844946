"""Background jobs: ordering, timeouts and shutdown."""

import subprocess
import sys
import threading
from itertools import count

import pytest

from paperdesk.monitor import jobs
from paperdesk.monitor.jobs import BackgroundJob, JobRunner
from tests.helpers import wait_until

HUNG_JOB_PROGRAM = """
import threading
from paperdesk.monitor.jobs import BackgroundJob, JobRunner

has_started = threading.Event()

def hang():
    has_started.set()
    threading.Event().wait()

runner = JobRunner()
runner.submit_job(BackgroundJob("hung", hang, 3600))
has_started.wait()
runner.close(0)
"""


def test_submissions_during_run_coalesce_into_one_later_run():
    events = []
    is_unblocked = threading.Event()

    def record_run():
        events.append("start")
        is_unblocked.wait()
        events.append("end")

    runner = JobRunner()
    job = BackgroundJob("job", record_run, 60)
    runner.submit_job(job)
    wait_until(lambda: events)
    for _ in range(5):
        runner.submit_job(job)
    is_unblocked.set()
    runner.close(60)
    assert events == ["start", "end", "start", "end"]


@pytest.mark.parametrize("failure", ["exception", "timeout"])
def test_failed_run_logged_and_repeated(monkeypatch, caplog, failure):
    monkeypatch.setattr(jobs, "ERROR_RETRY_SECONDS", 0.01)
    run_indices = count()
    has_succeeded = threading.Event()

    def fail_once():
        if next(run_indices):
            has_succeeded.set()
        elif failure == "timeout":
            has_succeeded.wait()
        else:
            raise ValueError("first run")

    runner = JobRunner()
    runner.submit_job(BackgroundJob("job", fail_once, 0.05))
    wait_until(has_succeeded.is_set)
    runner.close(60)
    assert "a background job failed" in caplog.text


def test_hung_job_does_not_block_interpreter_exit():
    result = subprocess.run(
        [sys.executable, "-c", HUNG_JOB_PROGRAM], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
