"""Validating a change to a live desk's configuration, and storing it with its effective day."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from paperdesk.config.history import ConfigVersion, get_start_day, merge_settings
from paperdesk.config.instruments import SOURCE_KEYS
from paperdesk.config.loading import Config
from paperdesk.config.settings import Settings
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.errors import InputError
from paperdesk.ledger.alerts import log_alerts, store_alerts
from paperdesk.ledger.configs import delete_config, read_config_versions, store_config
from paperdesk.ledger.database import Ledger
from paperdesk.market.alerts import Alert
from paperdesk.market.calendar import MIN_DAY, Day, format_day, format_timestamp
from paperdesk.market.currencies import to_main_unit
from paperdesk.monitor.tables import format_money

_MAX_LISTED_KEYS = 8


def keep_stored_risk_rules(config: Config, ledger: Ledger) -> Config:
    """Return `config` with `risk.enabled = true` for the books that ledger format 2 stored with risk rules.

    Those books ran every rule by default, and an upgrade must not change how they trade. A book that sets
    `risk.enabled` itself is unchanged.
    """
    format_2_books = {
        name: book
        for version in read_config_versions(ledger)
        for name, book in version.settings.books.items()
        if "max_volume_share" not in book.model_fields_set
    }
    if not format_2_books:
        return config
    book_tables = dict(config.table["books"])
    for name, table in book_tables.items():
        if name in format_2_books and format_2_books[name].risk.enabled:
            book_tables[name] = table | {"risk": {"enabled": True} | table.get("risk", {})}
    return config.replace_table({**config.table, "books": book_tables})


def resolve_successor(config: ResolvedConfig, ledger: Ledger) -> ResolvedConfig:
    """Return `config` with the ledger's start day and ordering. Raise if it changes an immutable key."""
    effective_versions = read_config_versions(ledger, ledger.get_last_day("sealed") or MIN_DAY)
    if not config.settings.start:
        config = config.replace_start(get_start_day(effective_versions))
    _validate_immutable_keys(config.settings, effective_versions)
    return config.reorder_like(read_config_versions(ledger)[-1].settings)


def list_config_changes(config: ResolvedConfig, version: ConfigVersion) -> list[str]:
    """Return the keys and strategy files in which `config` differs from a stored version."""
    if config.to_json() == version.body:
        return []
    return config.list_differences(ResolvedConfig.from_json(version.body, is_lenient=True))


def store_config_change(
    ledger: Ledger, config: ResolvedConfig, changed_keys: list[str], first_day: Day, now: datetime
) -> None:
    """Store `config` from `first_day`, the day of the first decision after `now`.

    It replaces a stored version that has not taken effect before that day.
    """
    versions = read_config_versions(ledger)
    # A change of source alters no stored input, and a failed source must be replaceable immediately.
    if all(map(_is_source_key, changed_keys)):
        first_day = (ledger.get_last_day("sealed") or MIN_DAY) + 1
    first_day = max(first_day, versions[-1].first_day)
    earlier_versions = [version for version in versions if version.first_day < first_day]
    _validate_immutable_keys(config.settings, earlier_versions)
    is_replacing = len(earlier_versions) < len(versions)
    is_revert = is_replacing and not list_config_changes(config, earlier_versions[-1])

    listed_keys = ", ".join(changed_keys[:_MAX_LISTED_KEYS])
    if len(changed_keys) > _MAX_LISTED_KEYS:
        listed_keys += " and more"
    first_date = format_day(first_day)
    message = f"{listed_keys} changed at {format_timestamp(now)}, for the decisions from {first_date} on"
    alert_key = f"{format_timestamp(now)} {' '.join(changed_keys)}"
    with ledger.begin_transaction():
        if is_revert:
            delete_config(ledger, first_day)
        else:
            store_config(ledger, first_day, config.to_json(), now)
        new_alerts = store_alerts(ledger, [Alert(first_date, "", "", "config-changed", message, alert_key)])
    log_alerts(new_alerts)


def _is_source_key(key: str) -> bool:
    table, *path = key.split(".")
    return table in ("instruments", "fx") and any(part in SOURCE_KEYS for part in path[1:])


def _validate_immutable_keys(settings: Settings, versions: Sequence[ConfigVersion]) -> None:
    for key, reason in _find_immutable_changes(settings, merge_settings(versions)):
        raise InputError(f"{key} cannot change: {reason}. Revert the edit, or start a new desk with --state")


def _find_immutable_changes(new_settings: Settings, old_settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield keys with reasons. `old_settings` has every book and instrument that the desk ever had."""
    if new_settings.start != old_settings.start:
        yield "start", f"the ledger begins on {old_settings.start}"

    for name, new_book in new_settings.books.items():
        if (old_book := old_settings.books.get(name)) is None:
            continue
        for key in ("cash", "currency"):
            if getattr(new_book, key) != getattr(old_book, key):
                opening_cash = f"{format_money(old_book.cash, old_book.currency)} {old_book.currency}"
                yield (
                    f"books.{name}.{key}",
                    f"the book opened with {opening_cash} (a new name opens a new book)",
                )
        if new_book.positions != old_book.positions:
            yield f"books.{name}.positions", "the book has opened (a new name opens a new book)"

    for name in new_settings.fx.keys() & old_settings.instruments.keys():
        yield f"fx.{name}", "the ledger has an instrument of that name"
    for name in new_settings.instruments.keys() & old_settings.fx.keys():
        yield f"instruments.{name}", "the ledger has an exchange rate of that name"

    new_products = new_settings.get_products()
    old_products = old_settings.get_products()
    for name, new_instrument in new_settings.instruments.items():
        if (old_instrument := old_settings.instruments.get(name)) is None:
            continue
        if new_instrument.kind != old_instrument.kind:
            yield f"instruments.{name}.kind", f'its bars are stored with kind = "{old_instrument.kind}"'
        # A change of the main currency is refused on fetching, when the source's currency is known too.
        if to_main_unit(new_instrument.currency)[1] != to_main_unit(old_instrument.currency)[1]:
            yield (
                f"instruments.{name}.currency",
                "new prices would differ from stored ones by a factor of 100",
            )
        if new_products[name] != old_products[name]:
            reason = "new rules would rewrite its past rolls, so they need an instrument with another name"
            yield f"the contracts and roll rules of instruments.{name}", reason
