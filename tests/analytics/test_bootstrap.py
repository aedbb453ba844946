"""The bootstrap intervals have their nominal coverage and agree with the `arch` package."""

import numpy as np
import pytest

from paperdesk.analytics.statistics import (
    compute_sharpe_difference_interval,
    compute_sharpe_interval,
    get_block_length,
)

DAY_COUNT = 1260
RUN_COUNT = 300


def compute_reference_sharpe(returns):
    return returns.mean() / returns.std(ddof=1) * np.sqrt(252)


def generate_noise(kind, seed):
    """Return `RUN_COUNT` columns of shocks with mean 0 and variance 1."""
    rng = np.random.default_rng(seed)
    if kind == "fat-tailed":
        return rng.standard_t(5, (DAY_COUNT, RUN_COUNT)) / np.sqrt(5 / 3)
    shocks, variance = rng.standard_normal((DAY_COUNT, RUN_COUNT)), np.ones(RUN_COUNT)
    for day in range(1, DAY_COUNT):
        if kind == "autocorrelated":
            shocks[day] = 0.3 * shocks[day - 1] + np.sqrt(1 - 0.3**2) * shocks[day]
        else:
            variance = 0.02 + 0.08 * shocks[day - 1] ** 2 + 0.9 * variance
            shocks[day] *= np.sqrt(variance)
    return shocks


def compute_coverage(intervals, true_value):
    return np.mean([interval.low <= true_value <= interval.high for interval in intervals])


@pytest.mark.parametrize("kind", ["fat-tailed", "autocorrelated", "garch"])
def test_sharpe_interval_has_nominal_coverage(kind):
    returns = 0.01 * (0.8 / np.sqrt(252) + generate_noise(kind, 1))
    assert (
        0.91 <= compute_coverage([compute_sharpe_interval(series, 252) for series in returns.T], 0.8) <= 0.98
    )


def test_difference_interval_has_nominal_coverage_and_cancels_common_noise():
    market, idiosyncratic = generate_noise("garch", 2), generate_noise("autocorrelated", 3)
    benchmark = 0.01 * (0.5 / np.sqrt(252) + market)
    returns = 0.005 * (0.8 / np.sqrt(252) + 0.96 * market + 0.28 * idiosyncratic)
    difference_intervals = [
        compute_sharpe_difference_interval(series, other, 252)
        for series, other in zip(returns.T, benchmark.T, strict=True)
    ]
    assert 0.91 <= compute_coverage(difference_intervals, 0.3) <= 0.98
    single_interval = compute_sharpe_interval(returns[:, 0], 252)
    assert (
        difference_intervals[0].high - difference_intervals[0].low
        < (single_interval.high - single_interval.low) / 2
    )


def test_intervals_agree_with_arch():
    from arch.bootstrap import CircularBlockBootstrap

    benchmark = 0.0003 + 0.01 * generate_noise("garch", 4)[:, 0]
    returns = 0.0002 + 0.5 * benchmark + 0.004 * generate_noise("autocorrelated", 5)[:, 0]
    expected = CircularBlockBootstrap(get_block_length(DAY_COUNT), returns, benchmark, seed=1).conf_int(
        lambda series, other: np.array(
            [
                compute_reference_sharpe(series),
                compute_reference_sharpe(series) - compute_reference_sharpe(other),
            ]
        ),
        5000,
        method="percentile",
    )
    actual = (
        compute_sharpe_interval(returns, 252),
        compute_sharpe_difference_interval(returns, benchmark, 252),
    )
    for interval, (low, high) in zip(actual, expected.T, strict=True):
        assert (interval.low, interval.high) == pytest.approx((low, high), abs=0.05 * (high - low))
    assert actual[0].estimate == pytest.approx(compute_reference_sharpe(returns))
    assert actual[1].estimate == pytest.approx(
        compute_reference_sharpe(returns) - compute_reference_sharpe(benchmark)
    )


def test_intervals_are_seeded_and_handle_degenerate_returns():
    returns = 0.01 * generate_noise("fat-tailed", 6)[:, 0]
    assert (
        compute_sharpe_interval(returns, 252)
        == compute_sharpe_interval(returns, 252)
        != compute_sharpe_interval(returns, 252, 1)
    )
    assert compute_sharpe_interval(returns[:59], 252) is None
    assert compute_sharpe_interval(np.zeros(500), 252) is None
    assert compute_sharpe_difference_interval(returns, np.full(DAY_COUNT, 0.0001), 252) is None
    zero_difference = compute_sharpe_difference_interval(returns, returns, 252)
    assert (zero_difference.low, zero_difference.high) == pytest.approx((0, 0), abs=1e-12)
    single_gain = compute_sharpe_interval(np.r_[0.01, np.zeros(299)], 252)
    assert single_gain.low == 0 < single_gain.high < 3
