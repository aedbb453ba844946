"""An atomic write leaves either the old file or the complete new one."""

import os
import resource
import subprocess

import pytest

from paperdesk.serialization import replace_atomically, write_atomically
from tests.helpers import PAPERDESK_COMMAND


def test_failed_block_keeps_original_and_deletes_temporary_files(tmp_path):
    path = tmp_path / "ledger.sqlite"
    path.write_text("original")
    with pytest.raises(ZeroDivisionError), replace_atomically(path) as temporary_path:
        temporary_path.write_text("incomplete")
        (tmp_path / f"{temporary_path.name}-wal").touch()
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "original"


def test_stale_temporary_file_is_deleted_first(tmp_path):
    path = tmp_path / "ledger.sqlite"
    (tmp_path / "ledger.sqlite.partial").write_text("stale")
    with replace_atomically(path) as temporary_path, temporary_path.open("a") as file:
        file.write("new")
    assert path.read_text() == "new"


def test_write_follows_symbolic_link(tmp_path):
    link = tmp_path / "link.html"
    link.symlink_to("target.html")
    write_atomically(link, "é")
    assert link.is_symlink()
    assert (tmp_path / "target.html").read_bytes() == "é".encode()


def test_failed_init_names_file_and_leaves_no_truncated_copy(tmp_path):
    process = subprocess.run(
        [*PAPERDESK_COMMAND, "init", "-c", tmp_path / "desk.toml"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert (process.returncode, process.stderr) == (1, f"paperdesk: {tmp_path}/desk.toml: File too large\n")
    assert not list(tmp_path.iterdir())
