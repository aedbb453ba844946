"""The risk rules, in the order that they apply: limits, volatility regime, drawdown stop, no-trade band."""

from typing import Literal

import numpy as np

from paperdesk.config.settings import RiskSettings
from paperdesk.execution.broker import ApprovedTargets
from paperdesk.execution.journal import Journal
from paperdesk.execution.kernels import WEIGHT_TOLERANCE, ReasonCodes
from paperdesk.execution.state import StateFields, bind_state_fields
from paperdesk.market.alerts import CLEARED_SUFFIX
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.calendar import MIN_DAY, Day
from paperdesk.market.costs import Costs
from paperdesk.market.orders import ORDER_REASONS
from paperdesk.risk import kernels

BreachSubject = Literal["target", "position"]

# The cost per trade at which an instrument's band equals `risk.band`.
_BAND_REFERENCE_COST = 0.001
_STATE_ATTRIBUTES = frozendict(
    peak="peak_equity",
    paused="cooldown_days_left",
    scale="scale_factors",
    wanted="target_weights",
    stormy="regime_alert_flags",
    breach="breach_subject",
    stop_day="stop_day",
    stop_peak="stop_peak_equity",
)


class RiskRules:
    """Adjusts one book's weights, and records each adjustment and alert in the journal."""

    def __init__(self, settings: RiskSettings, costs: Costs, journal: Journal) -> None:
        instrument_count = len(costs.fee)
        self._settings = settings
        self._journal = journal
        self.set_trade_costs(costs.per_trade)
        # Weights are rounded to six decimals, so n of them can sum to n millionths above a limit.
        self._sum_tolerance = instrument_count * 1e-6
        self._max_weights = np.full(instrument_count, settings.max_weight)
        self._weight_threshold = settings.max_weight + WEIGHT_TOLERANCE
        self._gross_threshold = settings.max_gross + self._sum_tolerance
        self._margin_threshold = settings.max_margin + self._sum_tolerance
        self._all_true = np.ones(instrument_count, dtype=bool)
        self._all_false = np.zeros(instrument_count, dtype=bool)
        self._reason_codes = {
            reason: np.full(instrument_count, code) for code, reason in enumerate(ORDER_REASONS)
        }

        self.peak_equity = 0.0
        self.cooldown_days_left = 0
        self.stop_day = MIN_DAY
        self.stop_peak_equity = 0.0
        """The peak from which the last drawdown stop was measured."""
        self.scale_factors = np.ones(instrument_count)
        """The fraction of each target weight that the regime rule and the drawdown stop allow."""
        self.target_weights = np.zeros(instrument_count)
        self.regime_alert_flags = np.zeros(instrument_count)
        """1 while an instrument's high-volatility alert is active."""
        self.breach_subject: BreachSubject | Literal[""] = ""
        """What exceeds a limit, while the `limit` alert is active."""

    @property
    def state_fields(self) -> StateFields:
        return bind_state_fields(self, _STATE_ATTRIBUTES)

    def get_implied_targets(self, ordered_weights: Floats) -> Floats:
        """Return the targets that a hold implies: `ordered_weights`, or the last target if it is scaled."""
        return np.where(self.scale_factors == 1, ordered_weights, self.target_weights)

    def set_trade_costs(self, cost_rates: Floats) -> None:
        # The optimal no-trade region widens with the cube root of a proportional cost.
        self._bands = np.minimum(self._settings.band * np.cbrt(cost_rates / _BAND_REFERENCE_COST), 0.5)

    def exclude_cash_flow(self, cash_flow: float, equity: float) -> None:
        """Rescale the peaks, so that drawdowns follow time-weighted returns. `equity` includes the flow."""
        if equity > cash_flow:
            self.peak_equity *= equity / (equity - cash_flow)
            self.stop_peak_equity *= equity / (equity - cash_flow)

    def approve_unchanged(self, targets: Floats, is_kept: Mask | None) -> ApprovedTargets:
        is_changed = self._all_true if is_kept is None else ~is_kept
        return ApprovedTargets(targets, is_changed, self._all_false, self._reason_codes["rebalance"], True)

    def review_drawdown_stop(self, ex_day: Day, equity: float) -> None:
        """End today a cooldown that only a late corporate action with this `ex_day` caused."""
        is_within_limit = equity >= self.stop_peak_equity * (1 - self._settings.max_drawdown)
        if self.cooldown_days_left and self.stop_day >= ex_day and is_within_limit:
            self.cooldown_days_left = 1

    def has_only_limits(self) -> bool:
        """Return whether the regime rule, the drawdown stop and the band are off, and have no effect left."""
        settings = self._settings
        is_off = (settings.regime_scale, settings.max_drawdown, settings.band) == (1, 1, 0)
        is_scaled = (
            self.cooldown_days_left or self.regime_alert_flags.any() or (self.scale_factors != 1).any()
        )
        return is_off and not is_scaled

    def limit_new_targets(self, targets: Floats, margin_rates: Floats) -> Floats:
        self.target_weights = targets
        limits = self._max_weights, self._settings.max_gross, self._settings.max_margin
        weights, breached_limits = self._limit_targets(margin_rates, *limits)
        self._update_limit_alert(breached_limits, "target")
        return weights

    def apply_rules(
        self,
        targets: Floats | None,
        is_kept: Mask | None,
        current_weights: Floats,
        ordered_weights: Floats,
        order_reasons: ReasonCodes,
        is_high_volatility: Mask,
        margin_rates: Floats,
        equity: float,
    ) -> ApprovedTargets | None:
        """Apply every rule for one day. Return None if `targets` is None and no rule requires a trade.

        `ordered_weights` are the weights after the open orders fill, and `order_reasons` are their reasons.
        """
        settings, was_in_cooldown = self._settings, self.cooldown_days_left > 0
        self.update_drawdown_stop(equity)
        self._update_regime_alerts(is_high_volatility, ordered_weights if targets is None else targets)
        regime_factors = np.where(is_high_volatility, settings.regime_scale, 1.0)
        scale_factors = 0 * regime_factors if self.cooldown_days_left else regime_factors
        is_rescaled = scale_factors != self.scale_factors
        has_rescaled = bool(np.count_nonzero(is_rescaled))
        is_rebalance = targets is not None
        if targets is not None:
            weights = self.limit_new_targets(targets, margin_rates)
            is_limited = bool(self.breach_subject)
        else:
            breached_limits, limits = self._get_position_limits(current_weights, margin_rates)
            self._update_limit_alert(breached_limits, "position")
            if not (breached_limits or has_rescaled):
                return None
            self.target_weights = self.get_implied_targets(ordered_weights)
            weights, _ = self._limit_targets(margin_rates, *limits)
            is_limited = bool(breached_limits)

        self.scale_factors = scale_factors
        weights = self._journal.record_adjustments("regime", weights, weights * regime_factors)
        if self.cooldown_days_left:
            weights = self._journal.record_adjustments("drawdown", weights, 0 * weights)
        is_changed = self._all_true
        if not is_rebalance or is_kept is not None:
            # A held position trades only if a rule rescales it, or to bring the book within a limit.
            is_reduced = (np.abs(weights) <= np.abs(ordered_weights) - WEIGHT_TOLERANCE) & is_limited
            is_changed = is_rescaled | is_reduced | (False if is_kept is None else ~is_kept)
        is_in_band = self._apply_band(weights, current_weights, is_changed, is_rescaled, margin_rates)

        reasons = self._reason_codes["rebalance"]
        if not is_rebalance:
            # A limit that only shrinks an open order leaves it its reason, so a `limit` fill always reduces.
            is_reduction = (weights * current_weights >= 0) & (np.abs(weights) <= np.abs(current_weights))
            reasons = np.where(is_reduction, self._reason_codes["limit"], order_reasons)
        if self.cooldown_days_left or (was_in_cooldown and not is_rebalance):
            reasons = self._reason_codes["drawdown"]
        elif has_rescaled:
            is_regime_order = is_rescaled & (current_weights != 0) if is_rebalance else is_rescaled
            reasons = np.where(is_regime_order, self._reason_codes["regime"], reasons)
        return ApprovedTargets(weights, is_changed, is_in_band, reasons, is_rebalance)

    def _get_position_limits(
        self, current_weights: Floats, margin_rates: Floats
    ) -> tuple[list[str], tuple[Floats, float, float]]:
        """Return the limits that the positions exceed, and the weight, gross and margin limits for a hold.

        An exceeded limit is tightened by the band, so that the next small move does not exceed it again.
        """
        settings, breached_limits = self._settings, []
        max_weights, max_gross, max_margin = self._max_weights, settings.max_gross, settings.max_margin
        largest, gross, margin = kernels.measure_exposure(current_weights, margin_rates)
        if largest > self._weight_threshold:
            breached_limits.append("max_weight")
            max_weights = max_weights * (1 - self._bands * (np.abs(current_weights) > self._weight_threshold))
        if gross > self._gross_threshold:
            breached_limits.append("max_gross")
            max_gross *= 1 - self._bands.mean()
        if margin > self._margin_threshold:
            breached_limits.append("max_margin")
            max_margin *= 1 - self._bands.mean()
        return breached_limits, (max_weights, max_gross, max_margin)

    def _limit_targets(
        self, margin_rates: Floats, max_weights: Floats, max_gross: float, max_margin: float
    ) -> tuple[Floats, list[str]]:
        """Return `target_weights` reduced to these limits, and the limits that they exceeded."""
        record_adjustments, breached_limits = self._journal.record_adjustments, []
        weights, is_clipped = kernels.clip_weights(self.target_weights, max_weights)
        if is_clipped:
            breached_limits.append("max_weight")
            record_adjustments("max-weight", self.target_weights, weights)
        _, gross, margin = kernels.measure_exposure(weights, margin_rates)
        if gross > max_gross + self._sum_tolerance:
            breached_limits.append("max_gross")
            weights = record_adjustments("max-gross", weights, weights * (max_gross / np.abs(weights).sum()))
            _, gross, margin = kernels.measure_exposure(weights, margin_rates)
        if margin > max_margin + self._sum_tolerance:
            breached_limits.append("max_margin")
            scaled_weights = np.where(margin_rates > 0, weights * (max_margin / margin), weights)
            weights = record_adjustments("margin", weights, scaled_weights)
        return weights, breached_limits

    def _apply_band(
        self,
        weights: Floats,
        current_weights: Floats,
        is_changed: Mask,
        is_rescaled: Mask,
        margin_rates: Floats,
    ) -> Mask:
        """Return the positions that need no order. The band never leaves gross or margin above its limit."""
        is_in_band, banded_weights = kernels.apply_band(
            weights, current_weights, self._bands, is_changed, is_rescaled, self._weight_threshold
        )
        _, gross, margin = kernels.measure_exposure(banded_weights, margin_rates)
        if gross > self._gross_threshold or margin > self._margin_threshold:
            is_in_band &= np.abs(current_weights) <= np.abs(weights)
            banded_weights = np.where(is_in_band, current_weights, weights)
        self._journal.record_adjustments("band", weights, banded_weights)
        return is_in_band

    def _update_regime_alerts(self, is_high_volatility: Mask, weights: Floats) -> None:
        changed_indices = kernels.update_regime_alerts(is_high_volatility, self.regime_alert_flags, weights)
        if changed_indices is None:
            return
        for index in changed_indices.tolist():
            if self.regime_alert_flags[index]:
                message = f"volatility is high, so it keeps {self._settings.regime_scale:.0%} of its weight"
                self._journal.add_alert("regime", message, index)
            else:
                self._journal.add_alert("regime" + CLEARED_SUFFIX, "volatility is back to normal", index)

    def _update_limit_alert(self, breached_limits: list[str], subject: BreachSubject) -> None:
        """A breach by a target clears only with the next target, however many holds lie between them."""
        if breached_limits and not self.breach_subject:
            self._journal.add_alert(
                "limit", f"a {subject} exceeds {' and '.join(breached_limits)}, and is reduced"
            )
            self.breach_subject = subject
        elif self.breach_subject and not breached_limits and subject in ("target", self.breach_subject):
            self._journal.add_alert("limit" + CLEARED_SUFFIX, "it is within its limits again")
            self.breach_subject = ""

    def update_drawdown_stop(self, equity: float) -> None:
        if self.cooldown_days_left:
            self.cooldown_days_left -= 1
            # Reset the peak, which would otherwise trigger the stop again as soon as the cooldown ends.
            self.peak_equity = equity
            if not self.cooldown_days_left:
                self._journal.add_alert(
                    "drawdown" + CLEARED_SUFFIX, "the cooldown has ended, and it trades again"
                )
            return
        self.peak_equity = max(self.peak_equity, equity)
        if equity < self.peak_equity * (1 - self._settings.max_drawdown):
            self.cooldown_days_left = self._settings.cooldown
            self.stop_day, self.stop_peak_equity = self._journal.day, self.peak_equity
            cause = f"equity is {1 - equity / self.peak_equity:.1%} below its peak"
            self._journal.add_alert(
                "drawdown", f"{cause}; selling everything for {self.cooldown_days_left} days"
            )
