"""The deflated Sharpe ratio against its published example, and CSCV against a direct implementation."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from paperdesk.research.ranking import (
    compute_deflated_sharpe,
    compute_expected_max_sharpe,
    compute_overfitting_probability,
    compute_probabilistic_sharpe,
)


@pytest.mark.parametrize(
    ("trials", "skewness", "kurtosis", "expected"),
    [(100, -3, 10, 0.9004), (46, -3, 10, 0.9505), (88, 0, 3, 0.9505)],
)
def test_deflated_sharpe_matches_published_example(trials, skewness, kurtosis, expected):
    """A yearly ratio of 2.5 over five years of 250 days, among trials whose ratios have a variance of 1/2."""
    hurdle = compute_expected_max_sharpe(trials, np.sqrt(0.5 / 250))
    assert (
        round(compute_probabilistic_sharpe(2.5 / np.sqrt(250), hurdle, 1250, skewness, kurtosis), 4)
        == expected
    )
    assert trials != 100 or round(hurdle, 4) == 0.1132


@pytest.mark.parametrize("trials", [10, 100, 1000])
def test_expected_max_sharpe_matches_simulation(trials):
    simulated = np.random.default_rng(0).normal(0, 0.5, (3000, trials)).max(axis=1).mean()
    assert compute_expected_max_sharpe(trials, 0.5) == pytest.approx(simulated, rel=0.035)


def test_moments_match_scipy():
    returns = 0.021 - np.random.default_rng(1).gamma(2, 0.01, 800)
    moments = stats.skew(returns), stats.kurtosis(returns, fisher=False)
    expected = compute_probabilistic_sharpe(returns.mean() / returns.std(ddof=1), 0.05, 800, *moments)
    assert 0.1 < compute_deflated_sharpe(returns, 0.05) == pytest.approx(expected)


def compute_reference_probability(returns, blocks):
    parts, logits = np.array_split(returns, blocks), []
    for half in combinations(range(blocks), blocks // 2):
        in_sample = np.vstack([parts[index] for index in half])
        out_of_sample = np.vstack([part for index, part in enumerate(parts) if index not in half])
        best = np.argmax(in_sample.mean(axis=0) / in_sample.std(axis=0))
        rank = stats.rankdata(out_of_sample.mean(axis=0) / out_of_sample.std(axis=0))[best] / (
            returns.shape[1] + 1
        )
        logits.append(np.log(rank / (1 - rank)))
    return np.mean(np.less(logits, 0) + np.equal(logits, 0) / 2)


@pytest.mark.parametrize(("days", "trials", "blocks"), [(203, 2, 8), (400, 7, 10), (130, 90, 12)])
def test_cscv_matches_reference(days, trials, blocks):
    random = np.random.default_rng(trials)
    returns = random.normal(0, 0.01, (days, trials))
    returns -= 0.6 * returns.mean(axis=0)
    assert (
        0
        < compute_overfitting_probability(returns, blocks)
        == pytest.approx(compute_reference_probability(returns, blocks))
    )


def test_cscv_is_half_for_noise_and_zero_for_skill():
    noise = np.random.default_rng(2).normal(0, 0.01, (60, 800, 20))
    assert np.mean([compute_overfitting_probability(returns, 8) for returns in noise]) == pytest.approx(
        0.5, abs=0.07
    )
    assert compute_overfitting_probability(noise[0] + np.r_[0.003, np.zeros(19)]) < 0.01
    # With every mean index zero, a gain in one half is a loss in the other.
    assert compute_overfitting_probability(noise[0] - noise[0].mean(axis=0)) == 1


def test_cscv_requires_distinct_trials_and_enough_days():
    returns = np.random.default_rng(3).normal(0.003, 0.01, (400, 2))
    assert compute_overfitting_probability(returns[:, [0, 0]]) is None
    assert compute_overfitting_probability(returns[:63]) is None
    assert compute_overfitting_probability(np.column_stack([np.zeros(400), returns[:, 0]])) < 0.01
