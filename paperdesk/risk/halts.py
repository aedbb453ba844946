"""Halts that a user commands. A halted book places no orders, and trades to its last target on resuming."""

from collections.abc import Sequence

import numpy as np

from paperdesk.execution.account import Account
from paperdesk.execution.broker import HaltInstruction
from paperdesk.execution.state import StateFields, bind_state_fields
from paperdesk.market.alerts import CLEARED_SUFFIX
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.calendar import Day
from paperdesk.risk.rules import RiskRules

HaltCommands = Sequence[tuple[Day, str]]
"""A book's `halt`, `flatten` and `resume` commands in the order given, each with its first day."""

_STATE_ATTRIBUTES = frozendict(
    command="command", deferring="has_deferred_targets", deferred="deferred_targets", kept="kept_flags"
)


class HaltTracker:
    def __init__(self, commands: HaltCommands, account: Account, rules: RiskRules) -> None:
        self._commands = commands
        self._account = account
        self._rules = rules
        self.command = "resume"
        """The last command that has taken effect."""
        self.has_deferred_targets = False
        self.deferred_targets = np.zeros(len(account.quantities))
        self.kept_flags = np.zeros(len(account.quantities))
        """1 where the deferred target is `KEEP` and the halt has changed nothing that resuming restores."""

    @property
    def state_fields(self) -> StateFields:
        return bind_state_fields(self, _STATE_ATTRIBUTES)

    @property
    def is_halted(self) -> bool:
        return self.command != "resume"

    @property
    def is_resuming_kept_targets(self) -> bool:
        return self.has_deferred_targets and not self.is_halted and bool(self.kept_flags.any())

    def apply_commands(self, day: Day) -> None:
        """Take the last command whose first day is on or before `day`, and add alerts if it is new."""
        if not self._commands and not self.is_halted:
            return
        commands = (command for first_day, command in reversed(self._commands) if first_day <= day)
        command, journal = next(commands, "resume"), self._account.journal
        if command == self.command:
            return
        if command == "resume":
            journal.add_alert("halt" + CLEARED_SUFFIX, "resumed")
        elif not self.is_halted:
            journal.add_alert("halt", "halted; it places no orders until `paperdesk resume`")
        if command == "flatten":
            journal.add_alert("flatten", "closing every position")
        self.command = command

    def defer_targets(self, targets: Floats | None, is_kept: Mask | None, prices: Floats) -> HaltInstruction:
        """On a halted day, store the weights to trade to on resuming, and return the broker's instruction."""
        account, is_flattening = self._account, self.command == "flatten"
        unit_weights = account.money_scale * prices / account.equity
        if is_flattening or targets is not None or not self.has_deferred_targets:
            self.kept_flags[:] = 0 if is_flattening or is_kept is None else is_kept
            self.kept_flags[account.has_cancellable_order] = 0
        if targets is not None:
            self.has_deferred_targets, self.deferred_targets = True, targets
            allowed_weights = account.quantities * unit_weights * (not is_flattening)
            account.journal.record_adjustments("halt", targets, allowed_weights)
        elif not self.has_deferred_targets and (is_flattening or account.has_cancellable_order.any()):
            # A strategy that keeps returning None would otherwise never restore these positions.
            ordered_weights = (account.quantities + account.order_quantities) * unit_weights
            self.has_deferred_targets = True
            self.deferred_targets = self._rules.get_implied_targets(ordered_weights)
        return HaltInstruction.FLATTEN if is_flattening else HaltInstruction.CANCEL_ORDERS

    def release_targets(self, targets: Floats | None) -> Floats | None:
        """On a day without a halt, return `targets`, or the deferred targets if `targets` is None."""
        had_deferred_targets, self.has_deferred_targets = self.has_deferred_targets, False
        return self.deferred_targets if had_deferred_targets and targets is None else targets
