import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="orphans are counted with Linux's PR_SET_CHILD_SUBREAPER")
def test_random_kills_flushes_and_duplicates_leave_ledger_and_events_complete(redis_executable):
    command = [sys.executable, "-m", "benchmarks.chaos", "5", "2"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
