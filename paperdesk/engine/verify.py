"""Verifying a ledger: checking its hash chain and accounts, and recomputing its results from its inputs."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from paperdesk.bus.jobs import Bus
from paperdesk.bus.local import JobExecutor, LocalBus
from paperdesk.cache import Cache
from paperdesk.config.history import get_start_day
from paperdesk.engine.pipeline import Pipeline
from paperdesk.errors import PaperdeskError
from paperdesk.ledger import hashing, packed, verification
from paperdesk.ledger.configs import copy_configs, read_config_versions
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import copy_inputs
from paperdesk.ledger.verification import Difference, ReleaseSpan
from paperdesk.logs import ProgressCallback, ignore_progress
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_day, to_day
from paperdesk.versions import get_release_id

# Every recomputed decision finished once, though possibly on a faster machine.
_STRATEGY_TIMEOUT_SECONDS = 3600


def verify_ledger(
    state_directory: Path, progress: ProgressCallback = ignore_progress, *, strict: bool = False
) -> str:
    """Return a report of what was checked, or raise PaperdeskError for the earliest difference.

    It uses no cache and fits no model. A difference on days that another release wrote raises only if
    `strict` is true.
    """
    with Ledger.open_readonly(state_directory) as ledger:
        ledger.check_integrity()
        last_day = ledger.get_last_day("settled")
        if last_day is None:
            return "no day has been processed yet"
        start_day = get_start_day(read_config_versions(ledger))
        differences, unverified_spans, detail_lines = list[Difference](), list[Span](), list[str]()
        for release_span, difference in _recompute_ledger(ledger, last_day, progress):
            if difference and (strict or release_span.release_id == get_release_id()):
                differences.append(_add_writer_release(difference, release_span))
            elif difference:
                days = release_span.days
                first_day = min(max(to_day(difference.date), days.first), days.last)
                unverified_spans.append(Span(first_day, days.last))
            detail_lines += _describe_release_span(release_span, difference, start_day)
        differences += verification.find_imbalances(ledger)
        if mismatch_date := hashing.find_hash_mismatch(ledger):
            differences.append(Difference(mismatch_date, "the stored hash does not match the day's data"))
        if differences:
            date, description = min(differences, key=lambda difference: difference.date)
            raise PaperdeskError(f"the ledger differs on {date}: {description}")
        return "\n".join([*_summarize_checks(ledger, last_day, unverified_spans), *detail_lines])


def _recompute_ledger(
    ledger: Ledger, last_day: Day, progress: ProgressCallback
) -> list[tuple[ReleaseSpan, Difference | None]]:
    """Return each release's span of days with its first difference."""
    with Ledger.create_empty(None) as recomputed:
        with recomputed.begin_transaction():
            recomputed.initialize_schema("replay")
            copy_configs(ledger, recomputed)
            copy_inputs(ledger, recomputed, last_day)
        with closing(LocalBus(JobExecutor("auto", Cache(None)))) as bus:
            return [
                (release_span, _recompute_release_span(ledger, recomputed, bus, release_span, progress))
                for release_span in verification.read_release_spans(ledger, last_day, get_release_id())
            ]


def _recompute_release_span(
    ledger: Ledger, recomputed: Ledger, bus: Bus, release_span: ReleaseSpan, progress: ProgressCallback
) -> Difference | None:
    """Start from the writer's initial state, so that a difference does not propagate to later spans."""
    first_day, last_day = release_span.days
    is_current_release = release_span.release_id == get_release_id()
    differences = []
    if first_day > MIN_DAY:
        verification.restore_initial_state(ledger, recomputed, release_span)
    try:
        pipeline = Pipeline(
            None,
            recomputed,
            bus,
            Cache(None),
            may_fit=False,
            strategy_timeout_seconds=_STRATEGY_TIMEOUT_SECONDS,
        )
        pipeline.process_days(last_day, progress=progress)
    except PaperdeskError as error:
        if is_current_release:
            raise
        last_day = recomputed.get_last_day("settled") or MIN_DAY
        differences.append(Difference(format_day(last_day + 1), str(error)))
    differences += verification.find_result_differences(ledger, recomputed, Span(first_day, last_day))
    is_final_span = last_day == ledger.get_last_day("settled")
    if is_current_release and is_final_span:
        if not verification.has_equal_states(ledger, recomputed):
            differences.append(Difference(format_day(last_day), "the books' saved state"))
        if not verification.has_equal_orders(ledger, recomputed, first_day):
            differences.append(Difference(format_day(last_day), "the books' open or replaced orders"))
    return min(differences, key=lambda difference: difference.date, default=None)


def _add_writer_release(difference: Difference, release_span: ReleaseSpan) -> Difference:
    if release_span.release_id == get_release_id():
        return difference
    description = f"{difference.description} (written by release {release_span.release_id})"
    return Difference(difference.date, description)


def _summarize_checks(ledger: Ledger, last_day: Day, unverified_spans: list[Span]) -> Iterator[str]:
    day_count, last_date = verification.count_trading_days(ledger), format_day(last_day)
    if unverified_spans:
        unverified_count = sum(verification.count_trading_days(ledger, span) for span in unverified_spans)
        yield (
            f"recomputed {day_count - unverified_count} of {day_count} days, through {last_date}; "
            f"checked only the hash chain and the accounts for the other {unverified_count}"
        )
    else:
        yield f"verified {day_count} days and {packed.count_rows(ledger, 'fills')} fills, through {last_date}"
    if last_hash := hashing.get_day_hash(ledger, last_day):
        yield f"the hash chain and the accounts are consistent on every day; the last hash is {last_hash}"


def _describe_release_span(
    release_span: ReleaseSpan, difference: Difference | None, start_day: Day
) -> Iterator[str]:
    first_day, last_day = max(release_span.days.first, start_day), release_span.days.last
    stop_day = max(min(to_day(difference.date), last_day), first_day) if difference else last_day + 1
    release_id = release_span.release_id
    writer = "" if release_id == get_release_id() else f", which release {release_id} wrote"
    if first_day < stop_day:
        yield f"recomputed {format_day(first_day)} to {format_day(stop_day - 1)}{writer}"
    if difference and stop_day <= last_day:
        dates = f"{format_day(stop_day)} to {format_day(last_day)}"
        yield f"could not recompute {dates}{writer}: {difference.description}"
