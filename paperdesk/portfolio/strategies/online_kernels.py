"""Numba kernels for the online strategies' sequential updates.

Each `run_` kernel takes the current weights and returns the new weights after each row of `relatives`.
"""

import numpy as np

from paperdesk.jit import create_jit_decorator
from paperdesk.market.bars import Floats

_compile_kernel = create_jit_decorator(nogil=True, error_model="numpy")


@_compile_kernel
def project_onto_simplex(point: Floats) -> Floats:
    """Return the nearest long-only portfolio: subtract a threshold from each weight and clip at zero."""
    # The threshold increases monotonically, so a few passes find it without sorting (Michelot, 1986).
    threshold, previous_count = -np.inf, 0
    while True:
        total, count = 0.0, 0
        for weight in point:
            if weight > threshold:
                total, count = total + weight, count + 1
        if count == previous_count:
            return np.maximum(point - threshold, 0.0)
        threshold, previous_count = max(threshold, (total - 1) / count), count


@_compile_kernel
def run_passive_aggressive(weights: Floats, relatives: Floats, intervals: Floats) -> Floats:
    """Apply the smallest change of weights that makes the return on each row equal to its target.

    A row (low, high, target) of `intervals` applies to returns in (low, high]. Other returns cause no change.
    """
    result = np.empty_like(relatives)
    for row, relative in enumerate(relatives):
        portfolio_return, centered = (weights * relative).sum() - 1, relative - relative.mean()
        squared_norm = (centered * centered).sum()
        for low, high, target in intervals:
            if low < portfolio_return <= high:
                if squared_norm > 1e-24:
                    weights = project_onto_simplex(
                        weights + (target - portfolio_return) / squared_norm * centered
                    )
                break
        result[row] = weights
    return result


@_compile_kernel
def run_exponential_gradient(weights: Floats, relatives: Floats, learning_rate: float) -> Floats:
    result = np.empty_like(relatives)
    for row, relative in enumerate(relatives):
        gradient = learning_rate * relative / (weights * relative).sum()
        weights = weights * np.exp(gradient - gradient.max())
        weights = weights / weights.sum()
        result[row] = weights
    return result


@_compile_kernel
def run_anticor(weights: Floats, relatives: Floats, start_row: int, window: int, drift: bool) -> Floats:
    """Move weight from recent winners to the losers correlated with them at a lag, from `start_row` on."""
    log_relatives, count = np.log(relatives), len(weights)
    result, growth = np.empty((len(relatives) - start_row, count)), np.empty(count)
    earlier, recent = np.empty((window, count)), np.empty((window, count))
    for row in range(start_row, len(relatives)):
        if drift:
            weights = weights * relatives[row] / (weights * relatives[row]).sum()
        if row + 1 >= 2 * window:
            _standardize_columns(log_relatives[row + 1 - 2 * window : row + 1 - window], earlier, growth)
            _standardize_columns(log_relatives[row + 1 - window : row + 1], recent, growth)
            weights = _transfer_weights(weights, growth, earlier.T @ recent)
        result[row - start_row] = weights
    return result


@_compile_kernel
def _transfer_weights(weights: Floats, growth: Floats, lagged_correlation: Floats) -> Floats:
    """Return the weights after distributing each asset's weight in proportion to the claims on it."""
    count = len(weights)
    mean_reversion, claims, new_weights = (
        np.maximum(-np.diag(lagged_correlation), 0.0),
        np.empty(count),
        np.zeros(count),
    )
    for source in range(count):
        source_growth, source_reversion, total = growth[source], mean_reversion[source], 0.0
        for destination in range(count):
            has_claim = (source_growth >= growth[destination]) & (lagged_correlation[source, destination] > 0)
            claims[destination] = has_claim * (
                lagged_correlation[source, destination] + source_reversion + mean_reversion[destination]
            )
        for destination in range(count):
            total += claims[destination]
        if total > 0:
            share = weights[source] / total
            for destination in range(count):
                new_weights[destination] += claims[destination] * share
        else:
            new_weights[source] += weights[source]
    return new_weights


@_compile_kernel
def _standardize_columns(log_relatives: Floats, standardized: Floats, sums: Floats) -> None:
    """Fill `standardized` with columns of zero mean and unit norm, and `sums` with the column sums.

    Dot products of such columns are correlations. A constant column becomes zero.
    """
    day_count, count = log_relatives.shape
    sums[:] = 0
    for day in range(day_count):
        for column in range(count):
            sums[column] += log_relatives[day, column]
    means, norms = sums / day_count, np.zeros(count)
    for day in range(day_count):
        for column in range(count):
            standardized[day, column] = log_relatives[day, column] - means[column]
            norms[column] += standardized[day, column] ** 2
    for column in range(count):
        norms[column] = max(np.sqrt(norms[column]), 1e-12)
    for day in range(day_count):
        for column in range(count):
            standardized[day, column] /= norms[column]
