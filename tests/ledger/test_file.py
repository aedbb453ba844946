"""Damaged, deleted, read-only and private ledger files."""

import ctypes
import os
import shutil
import subprocess
from contextlib import closing

import pytest

from paperdesk.config.loading import load_config
from paperdesk.daemon.startup import open_supervised_service
from paperdesk.ledger.backup import create_backup
from paperdesk.ledger.file import ReplacedLedgerError
from tests.helpers import PAPERDESK_COMMAND, wait_until
from tests.monitor.helpers import Webhook

PAGE_SIZE = 16384
PR_CAPBSET_DROP = 24
CAP_DAC_OVERRIDE = 1
DAMAGES = {
    "empty": lambda content: b"",
    "half": lambda content: content[: len(content) // 2],
    "partial last page": lambda content: content[:-5000],
    "header": lambda content: bytes(4096) + content[4096:],
    "zeroed page": lambda content: content[: 5 * PAGE_SIZE] + bytes(PAGE_SIZE) + content[6 * PAGE_SIZE :],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_ledger_refused_and_left_unchanged(desk, cli, damage):
    desk.run_once(5)
    path = desk.state / "ledger.sqlite"
    path.write_bytes(content := DAMAGES[damage](path.read_bytes()))
    # `status` reads only the pages that it needs.
    for command in ["verify", "backup copy", "run --once"] + ["status"] * (damage != "zeroed page"):
        exit_code, _, error = cli(*command.split(), "-c", desk.save_config())
        assert exit_code == 1 and f"{path} is damaged" in error and "restore a backup" in error
    assert path.read_bytes() == content


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_removed_state_fails_cycles_and_alerts_once(desk, monkeypatch, change):
    desk.set_clock(3, 1)
    backup_directory = desk.directory / "backup"
    with closing(Webhook()) as webhook:
        monkeypatch.setenv("PAPERDESK_ALERT_URLS", webhook.url)
        monkeypatch.setenv("PAPERDESK_HEARTBEAT_URL", f"http://{webhook.address}/")
        config = load_config(desk.save_config())
        with open_supervised_service(config, desk.state, lambda: desk.now, "local", once=True) as service:
            service.run_cycle()
            wait_until(lambda: webhook.ping_count and webhook.messages)
            create_backup(desk.state, backup_directory)
            desk.state.rename(desk.directory / "removed")
            if change == "replaced":
                shutil.copytree(backup_directory, desk.state)
            for day in (4, 5):
                desk.set_clock(day, 1)
                with pytest.raises(ReplacedLedgerError, match=change):
                    service.run_cycle()
        _, failure = webhook.pop_messages()
        assert f"ledger.sqlite was {change}" in failure and webhook.ping_count == 1
    if change == "replaced":
        assert desk.get_days("days") == [1, 2] and not desk.get_alerts("cycle-failed")


def test_ledger_and_backup_are_private(desk, cli):
    desk.run_once(3)
    assert cli("backup", "copy", "-c", "paperdesk.toml")[0] == 0
    assert cli("replay", "-c", "paperdesk.toml", "--state", "past", "--end", "2024-01-03")[0] == 0
    for directory in (desk.state, desk.directory / "copy", desk.directory / "past"):
        modes = [path.stat().st_mode & 0o777 for path in (directory, directory / "ledger.sqlite")]
        assert modes == [0o700, 0o600]


def obey_file_modes():
    """Give up root's exemption from file modes, in a child process."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0) == 0


@pytest.mark.parametrize(
    ("command", "expected"), [("export days", "2024-01-02"), ("backup copy", "is copied")]
)
def test_read_only_backup_is_readable(desk, command, expected):
    desk.run_once(3)
    create_backup(desk.state, backup_directory := desk.directory / "backup")
    (backup_directory / "ledger.sqlite").chmod(0o400)
    backup_directory.chmod(0o500)
    process = subprocess.run(
        [*PAPERDESK_COMMAND, *command.split(), "-c", "paperdesk.toml", "--state", backup_directory],
        cwd=desk.directory,
        preexec_fn=obey_file_modes,
        capture_output=True,
        text=True,
    )
    assert expected in process.stdout, process.stderr
