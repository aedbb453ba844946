"""The risk rules' arithmetic, compiled with Numba. Arrays have one entry for each instrument.

Numba invalidates its cache only when this file changes. Touch it after changing `WEIGHT_TOLERANCE`.
"""

import numpy as np
from numpy.typing import NDArray

from paperdesk.execution.kernels import WEIGHT_TOLERANCE, jit
from paperdesk.market.bars import Floats, Mask


@jit
def measure_exposure(weights: Floats, margin_rates: Floats) -> tuple[float, float, float]:
    """Return the largest absolute weight, the gross weight, and the required margin over equity."""
    largest = gross = margin = 0.0
    for index in range(len(weights)):
        size = abs(weights[index])
        largest = max(largest, size)
        gross += size
        margin += size * margin_rates[index]
    return largest, gross, margin


@jit
def sum_funded_weights(weights: Floats, is_cash_instrument: Mask) -> float:
    """Return the cash that `weights` require, as a fraction of equity. Short sales supply cash."""
    total = 0.0
    for index in range(len(weights)):
        total += weights[index] * is_cash_instrument[index]
    return total


@jit
def clip_weights(weights: Floats, limits: Floats) -> tuple[Floats, bool]:
    """Return `weights` clipped to plus or minus `limits`, and whether any weight changed."""
    clipped, has_changed = np.empty(len(weights)), False
    for index in range(len(weights)):
        clipped[index] = min(max(weights[index], -limits[index]), limits[index])
        has_changed |= abs(clipped[index] - weights[index]) >= WEIGHT_TOLERANCE
    return clipped, has_changed


@jit
def update_regime_alerts(
    is_high_volatility: Mask, alert_flags: Floats, target_weights: Floats
) -> NDArray[np.int64] | None:
    """Update `alert_flags` in place and return the changed indices, or None.

    A flag is 1 if `is_high_volatility` is true and the flag was 1 or the target weight is nonzero.
    """
    changed_indices, change_count = np.empty(len(alert_flags), np.int64), 0
    for index in range(len(alert_flags)):
        is_relevant = alert_flags[index] == 1 or target_weights[index] != 0
        flag = 1.0 if is_high_volatility[index] and is_relevant else 0.0
        if flag != alert_flags[index]:
            alert_flags[index] = flag
            changed_indices[change_count] = index
            change_count += 1
    return changed_indices[:change_count] if change_count else None


@jit
def apply_band(
    weights: Floats,
    current_weights: Floats,
    bands: Floats,
    is_changed: Mask,
    is_rescaled: Mask,
    max_weight: float,
) -> tuple[Mask, Floats]:
    """Return which changed positions are within `bands` of `weights`, and the weights if those do not trade.

    The band does not apply to a position that a rule has just rescaled or that exceeds `max_weight`.
    """
    is_in_band, banded_weights = np.empty(len(weights), np.bool_), np.empty(len(weights))
    for index in range(len(weights)):
        weight, current = weights[index], current_weights[index]
        is_close = abs(weight - current) < bands[index] * max(abs(weight), abs(current))
        is_exempt = is_rescaled[index] or abs(current) > max_weight
        is_in_band[index] = is_changed[index] and is_close and not is_exempt
        banded_weights[index] = current if is_in_band[index] else weight
    return is_in_band, banded_weights
