"""Backups of a ledger that its daemon is writing."""

import threading

from paperdesk.daemon import commands
from paperdesk.ledger.backup import create_backup
from tests.helpers import read_exports


def test_backups_of_running_desk_verify_and_continue_trading(desk, cli):
    copies, stop_event = [], threading.Event()

    def create_backups():
        while not stop_event.wait(0.01):
            create_backup(desk.state, copy := desk.directory / f"copy-{len(copies)}")
            copies.append(copy)

    desk.set_clock(2)
    with desk.start_daemon() as run_cycle_on:
        run_cycle_on(2)
        commands.submit_halt(desk.state, None, True, desk.set_clock(2))
        (backup_thread := threading.Thread(target=create_backups)).start()
        for day in range(3, 25):
            run_cycle_on(day)
        stop_event.set()
        backup_thread.join()
    expected_exports = read_exports(desk.state)
    assert cli("backup", copies[0])[0] == cli("backup", "x", "--state", "nowhere")[0] == 2
    for desk.state in copies[:: len(copies) // 3]:
        assert [path.name for path in desk.state.iterdir()] == ["ledger.sqlite"] and desk.is_verified()
        desk.run_once(24)
        assert read_exports(desk.state) == expected_exports
