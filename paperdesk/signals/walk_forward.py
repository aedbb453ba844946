"""The refit schedule and the seed of each fit."""

import hashlib
from collections.abc import Sequence

from paperdesk.market.calendar import Day, get_year_start

WARM_UP_YEARS = 3


def get_refit_day(day: Day) -> Day:
    """Return the date of the fit that predicts `day`. The fit uses only bars before that date."""
    return get_year_start(day)


def get_next_refit_day(day: Day) -> Day:
    return get_year_start(day, 1)


def get_first_signal_day(start: Day) -> Day:
    """Return the first day with signals. It precedes `start` so that agents train on out-of-sample ones."""
    return get_year_start(start, -WARM_UP_YEARS)


def compute_fit_seed(seed: int, model: str, instruments: Sequence[str], day: Day) -> int:
    digest = hashlib.sha256(repr((seed, model, list(instruments), day)).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1
