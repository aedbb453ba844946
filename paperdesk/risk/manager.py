"""The risk manager: it turns a strategy's targets into the broker's instruction for the day."""

from functools import cached_property

import numpy as np

from paperdesk.config.settings import RiskSettings
from paperdesk.execution.broker import ApprovedTargets, Broker, HaltInstruction
from paperdesk.execution.funding import deduct_overdraft
from paperdesk.execution.state import StateFields
from paperdesk.market.alerts import CLEARED_SUFFIX
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.calendar import Day
from paperdesk.market.orders import ORDER_REASONS
from paperdesk.market.targets import StrategyTargets
from paperdesk.risk.halts import HaltCommands, HaltTracker
from paperdesk.risk.kernels import sum_funded_weights
from paperdesk.risk.rules import RiskRules
from paperdesk.signals.volatility import detect_high_volatility

# Above the sum that rounding each weight to six decimals can reach.
_MAX_FUNDED_WEIGHT = 1.005


class RiskManager:
    """Serves one book over one span. It reads the broker's account and never changes it."""

    def __init__(self, settings: RiskSettings, broker: Broker, halt_commands: HaltCommands) -> None:
        account, inputs = broker.account, broker.inputs
        self._broker = broker
        self._is_enabled = settings.enabled
        self._is_book_removed = bool(broker.is_removed.all())
        self._rules = RiskRules(settings, account.costs, account.journal)
        self._halts = HaltTracker(halt_commands, account, self._rules)
        self._is_all_tradable = inputs.is_tradable.all(axis=1).tolist()
        self._has_commissions = inputs.panel.has_column("trade_cost")
        self.is_leverage_alert_active = False
        self._no_trades = np.zeros(len(account.quantities))
        self._is_high_volatility = np.zeros_like(inputs.is_tradable)
        if settings.enabled and settings.regime_scale < 1:
            flags = [detect_high_volatility(bars, settings.regime_window) for bars in inputs.panel.bars]
            self._is_high_volatility[:] = inputs.panel.align_arrays(flags) == 1

    @property
    def state_fields(self) -> StateFields:
        return {
            **self._rules.state_fields,
            **self._halts.state_fields,
            "leveraged": (self, "is_leverage_alert_active"),
        }

    @property
    def is_halted(self) -> bool:
        return self._halts.is_halted

    def clear_removed_targets(self) -> None:
        """Zero the restored targets of removed instruments, so that no rule buys them again."""
        self._clear_targets(self._broker.is_removed)

    def apply_limits(
        self, day: Day, decision: StrategyTargets | None
    ) -> ApprovedTargets | HaltInstruction | None:
        """Return what the broker may trade today. None, as `decision` or as the result, is a hold.

        Call it after `Broker.open_day`.
        """
        account, inputs, row = self._broker.account, self._broker.inputs, self._broker.row
        if account.is_bankrupt or account.equity <= 0:
            return None  # The broker liquidates the account.
        closes = inputs.closes[row]
        if exited_indices := self._broker.triggers.exited_indices:
            self._clear_targets(exited_indices)
        if account.cash_flow:
            self._rules.exclude_cash_flow(account.cash_flow, account.equity)
        self._halts.apply_commands(day)
        if not decision and self._halts.is_resuming_kept_targets:
            ordered_weights = account.compute_weights(account.order_quantities, closes)
            decision = StrategyTargets(ordered_weights, np.ones(len(closes), dtype=bool))
        targets, is_kept = self._complete_targets(decision) if decision else (None, None)
        if self._halts.is_halted:
            return self._halts.defer_targets(targets, is_kept, closes)
        if self._is_book_removed:
            return None

        targets = self._halts.release_targets(targets)
        if targets is not None and not self._is_all_tradable[row]:
            tradable_targets = np.where(inputs.is_tradable[row], targets, 0)
            targets = account.journal.record_adjustments("no-price", targets, tradable_targets)
        if not self._is_enabled:
            return (
                None
                if targets is None
                else self._check_funding(self._rules.approve_unchanged(targets, is_kept))
            )
        if targets is not None and is_kept is None and self._has_only_limits:
            # Most books decide daily with no other rule, so this path determines the speed of a replay.
            self._rules.update_drawdown_stop(account.equity)
            weights = self._rules.limit_new_targets(targets, inputs.margin_rates[row])
            return self._check_funding(self._rules.approve_unchanged(weights, None))
        if self._has_commissions:
            self._rules.set_trade_costs(np.nan_to_num(inputs.panel["trade_cost"][row]))
        if self._broker.earliest_late_ex_day is not None:
            self._rules.review_drawdown_stop(self._broker.earliest_late_ex_day, account.equity)
        previous_scale_factors = self._rules.scale_factors
        current_weights = account.compute_weights(self._no_trades, closes)
        if targets is None:
            # The broker sells for a withdrawal, so the weights before that sale breach no limit.
            current_weights = deduct_overdraft(account, current_weights)
        approved = self._rules.apply_rules(
            targets,
            is_kept,
            current_weights,
            account.compute_weights(account.order_quantities, closes),
            account.order_reasons,
            self._is_high_volatility[row],
            inputs.margin_rates[row],
            account.equity,
        )
        if approved and (account.conditions.indices or (decision and decision.conditions)):
            approved = self._relabel_reductions(approved, decision, previous_scale_factors)
        return self._check_funding(approved) if approved and approved.is_rebalance else approved

    @cached_property
    def _has_only_limits(self) -> bool:
        """It is evaluated after the stored state is restored, and once true it stays true."""
        return self._rules.has_only_limits()

    def _clear_targets(self, instruments: Mask | list[int]) -> None:
        # The arrays may be those of a decision that is yet to be stored.
        self._rules.target_weights = self._rules.target_weights.copy()
        self._halts.deferred_targets = self._halts.deferred_targets.copy()
        self._rules.target_weights[instruments] = self._halts.deferred_targets[instruments] = 0

    def _complete_targets(self, decision: StrategyTargets) -> tuple[Floats, Mask | None]:
        """Return a weight for each of the broker's instruments, and which of them the strategy keeps."""
        targets, is_kept = decision.weights, decision.is_kept
        if removed_count := len(self._no_trades) - len(targets):
            targets = np.pad(targets, (0, removed_count))
        if is_kept is None:
            return targets, None
        is_kept = np.pad(is_kept, (0, removed_count))
        if self._halts.has_deferred_targets:
            is_restored = is_kept & (self._halts.kept_flags == 0)
            targets = np.where(is_restored, self._halts.deferred_targets, targets)
            is_kept = is_kept & ~is_restored
        kept_targets = self._rules.get_implied_targets(deduct_overdraft(self._broker.account, targets))
        return np.where(is_kept, kept_targets, targets), is_kept

    def _relabel_reductions(
        self, approved: ApprovedTargets, decision: StrategyTargets | None, previous_scale_factors: Floats
    ) -> ApprovedTargets:
        """Give the reason `rebalance` to conditional reductions on the day that a rule allows more weight.

        They are the strategy's. With the rule's reason, they would ignore their entry levels.
        """
        account, closes = self._broker.account, self._broker.inputs.closes[self._broker.row]
        current_weights = account.compute_weights(self._no_trades, closes)
        is_conditional = np.zeros(len(closes), dtype=bool)
        new_conditions = decision.conditions if decision else None
        is_conditional[[*account.conditions.indices, *(new_conditions or ())]] = True
        is_reduction = (approved.weights - current_weights) * current_weights < 0
        is_relabeled = is_conditional & is_reduction & (self._rules.scale_factors > previous_scale_factors)
        reasons = np.where(is_relabeled, ORDER_REASONS.index("rebalance"), approved.reasons)
        return approved._replace(reasons=reasons)

    def _check_funding(self, approved: ApprovedTargets) -> ApprovedTargets:
        """Alert while a target needs borrowed cash, which the broker does not lend. Return `approved`."""
        account = self._broker.account
        funded_weight = sum_funded_weights(approved.weights, account.is_cash_instrument)
        if (funded_weight > _MAX_FUNDED_WEIGHT) == self.is_leverage_alert_active:
            return approved
        self.is_leverage_alert_active = not self.is_leverage_alert_active
        if self.is_leverage_alert_active:
            message = f"its target needs {funded_weight:.0%} of equity in cash, and it cannot borrow"
            account.journal.add_alert("leverage", f"{message}; buys are reduced to the cash that it has")
        else:
            account.journal.add_alert("leverage" + CLEARED_SUFFIX, "its target needs no borrowed cash")
        return approved
