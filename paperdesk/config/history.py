"""The versions of a desk's configuration, each in effect from its first day."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from paperdesk.config.settings import Settings, StoredSettings
from paperdesk.market.calendar import Day, to_day


class ConfigVersion(NamedTuple):
    """A stored configuration, in effect from `first_day` until the next version."""

    first_day: Day
    body: str

    @property
    def settings(self) -> Settings:
        return _parse_body(self.body)[0]

    @property
    def sources(self) -> dict[str, str]:
        """The source code of each user strategy, by book."""
        return _parse_body(self.body)[1]


@lru_cache(maxsize=32)
def _parse_body(body: str) -> tuple[Settings, dict[str, str]]:
    stored = json.loads(body)
    return StoredSettings.from_table(stored["settings"], "the stored configuration"), stored["sources"]


def get_start_day(history: Sequence[ConfigVersion]) -> Day:
    start = history[0].settings.start
    assert start is not None, "a stored configuration has a start date"
    return to_day(start)


def merge_settings(history: Sequence[ConfigVersion]) -> Settings:
    """Return the latest settings, plus the last version of each removed book, instrument, root and pair."""
    latest = history[-1].settings
    if len(history) == 1:
        return latest
    all_settings = [version.settings for version in history]
    books = {
        name: book.model_copy(update={"instruments": settings.get_instruments(name)})
        for settings in all_settings
        for name, book in settings.books.items()
    }
    instruments = {
        name: instrument for settings in all_settings for name, instrument in settings.instruments.items()
    }
    roots = {name: root for settings in all_settings for name, root in settings.roots.items()}
    pairs = {name: pair for settings in all_settings for name, pair in settings.fx.items()}
    return latest.model_copy(update={"books": books, "instruments": instruments, "roots": roots, "fx": pairs})


def get_instrument_start_days(history: Sequence[ConfigVersion]) -> dict[str, Day]:
    """Return the day on which each instrument or pair, with its earlier bars, was added to the ledger."""
    return {
        name: version.first_day
        for version in reversed(history)
        for name in (*version.settings.instruments, *version.settings.fx)
    }
