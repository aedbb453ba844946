"""Holding back a configuration change that may be a truncated file, until a later cycle reads it again.

A file that was cut between two lines is still valid, and applying it would sell the books that it lost. The
content cannot distinguish that from a deliberate removal, but a deliberate removal persists.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec

from paperdesk.config.history import ConfigVersion
from paperdesk.config.loading import Config
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.ledger.alerts import emit_alerts
from paperdesk.ledger.database import Ledger
from paperdesk.market.alerts import CLEARED_SUFFIX, Alert
from paperdesk.market.calendar import format_timestamp
from paperdesk.serialization import write_atomically

HOLD_PERIOD = timedelta(hours=6)
_MAX_LISTED_LOSSES = 5


def list_losses(config: Config, resolved_config: ResolvedConfig, version: ConfigVersion) -> list[str]:
    """Describe each difference from the stored `version` that a truncated file would explain."""
    if config.file is None:
        return []
    stored, current = json.loads(version.body), json.loads(resolved_config.to_json())
    losses = [
        f"{key} is missing"
        for key in _find_lost_keys(stored["settings"], current["settings"], config.table, "")
    ]
    for book, source in resolved_config.sources.items():
        stored_source = version.sources.get(book, "").rstrip()
        if stored_source != source.rstrip() and stored_source.startswith(source.rstrip()):
            losses.append(f"the strategy file of book {book} lacks its end")
    if config.has_unterminated_number:
        losses.append(f"{config.file.name} ends in a number with no line end")
    return losses


def _find_lost_keys(
    stored: dict[str, Any], current: dict[str, Any], written: Mapping[str, Any], prefix: str
) -> Iterator[str]:
    """Yield the stored keys that are removed, or are reset to their defaults because they are not written."""
    # Defaults depend on a book's strategy, and on which of its risk keys are set.
    edited_keys = {key for key in written if stored.get(key) != current.get(key)}
    if prefix.startswith("books.") and (
        "strategy" in edited_keys or (edited_keys and prefix.endswith(".risk."))
    ):
        return
    for key, stored_value in stored.items():
        current_value, written_value = current.get(key), written.get(key)
        if stored_value == current_value:
            continue
        if isinstance(stored_value, dict) and isinstance(written_value, str | list):
            # A pair's table can be written as its source alone.
            continue
        if isinstance(stored_value, dict) and isinstance(current_value, dict):
            yield from _find_lost_keys(stored_value, current_value, written_value or {}, f"{prefix}{key}.")
        elif key not in written:
            yield prefix + key


class ChangeHold:
    """Stores in the state directory when a held change was first read, so that cron runs can confirm it."""

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / "held-change.json"

    def confirm_change(
        self, ledger: Ledger, config: ResolvedConfig, losses: list[str], now: datetime
    ) -> datetime | None:
        """Return when `config` was first read, or alert and return None until each loss is `HOLD_PERIOD` old.

        Each loss has its own time, so that further edits do not postpone a removal.
        """
        digest = hashlib.sha256(config.to_json().encode()).hexdigest()
        stored_times = {}
        with suppress(FileNotFoundError, msgspec.DecodeError):
            stored_times = msgspec.json.decode(self._path.read_bytes(), type=dict[str, datetime])
        first_read_times = {key: min(stored_times.get(key, now), now) for key in (digest, *losses)}
        release_time = max(first_read_times[loss] for loss in losses) + HOLD_PERIOD
        if now >= release_time:
            return first_read_times[digest]
        write_atomically(self._path, msgspec.json.encode(first_read_times))
        message = (
            f"the configuration may be truncated: {', '.join(losses[:_MAX_LISTED_LOSSES])}; the previous one "
            f"stays active, and the change applies if a cycle reads it again from "
            f"{format_timestamp(release_time)} on"
        )
        emit_alerts(ledger, [Alert(now.date().isoformat(), "", "", "config-held", message)])
        return None

    def release_change(self, ledger: Ledger, now: datetime) -> None:
        """End the hold, if there is one, after the change was applied or withdrawn."""
        self._path.unlink(missing_ok=True)
        message = f"no configuration change is held at {format_timestamp(now)}"
        emit_alerts(ledger, [Alert(now.date().isoformat(), "", "", "config-held" + CLEARED_SUFFIX, message)])
