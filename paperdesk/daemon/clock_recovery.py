"""Moving back the commands and configuration changes that a fast system clock dated in the future."""

from paperdesk.ledger.commands import read_commands, set_command_dates
from paperdesk.ledger.configs import move_configs
from paperdesk.ledger.database import Ledger
from paperdesk.logs import log
from paperdesk.market.calendar import Day, format_day, to_day

# An instrument that is added or removed can move the first decision by one day.
_TOLERANCE_DAYS = 1


def reschedule_future_changes(ledger: Ledger, next_decision_day: Day, target_day: Day) -> bool:
    """Move each change dated after `next_decision_day` to `target_day`. Return whether a configuration moved.

    A change applies from the first decision after it, so no correct clock gives a later date. Call it inside
    a transaction.
    """
    last_valid_day = next_decision_day + _TOLERANCE_DAYS
    command_days = {}
    command_day = target_day
    # A command must not take effect after a later one, or a halt could follow its own resumption.
    for record in reversed(read_commands(ledger)):
        if record.effective_date and not record.command.is_correction:
            if to_day(record.effective_date) > last_valid_day:
                command_days[record.number] = command_day
            else:
                command_day = min(command_day, to_day(record.effective_date))
    set_command_dates(ledger, command_days)
    has_moved_config = move_configs(ledger, last_valid_day, target_day)
    if command_days or has_moved_config:
        log.warning("changes that were dated in the future now apply earlier", date=format_day(target_day))
    return has_moved_config
