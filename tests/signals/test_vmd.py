import numpy as np
import pytest
from vmdpy import VMD

from paperdesk.signals import vmd


@pytest.mark.parametrize(("size", "modes", "seed"), [(256, 11, 0), (256, 11, 1), (256, 11, 2), (64, 3, 3)])
def test_modes_match_vmdpy(size, modes, seed):
    signal = np.random.default_rng(seed).normal(size=size).cumsum()
    expected, _, centers = VMD(signal, vmd.ALPHA, 0, modes, 0, 1, vmd.TOLERANCE)
    (actual,) = vmd.decompose_windows(signal[None], modes)
    error = (actual - expected[np.argsort(centers[-1])]) / np.ptp(signal)
    # vmdpy copies its highest frequency into the Nyquist bin, where a mirrored signal has no energy.
    nyquist = (-1.0) ** np.arange(size)
    error_without_nyquist = error - np.outer(error @ nyquist / size, nyquist)
    print(f"maximum relative error: {np.abs(error).max():.1e}")
    print(f"without the Nyquist frequency: {np.abs(error_without_nyquist).max():.1e}")
    assert np.abs(error).max() < 2e-3
    assert np.abs(error_without_nyquist).max() < 2e-5


def test_two_tones_are_separated():
    time = np.arange(256) + 0.5
    tones = np.cos(np.pi * np.outer([8, 100], time) / 256)
    (actual,) = vmd.decompose_windows(tones.sum(axis=0)[None], 2)
    np.testing.assert_allclose(actual, tones, atol=1e-3)


def test_single_window_matches_batch():
    windows = np.random.default_rng(0).normal(size=(9, 256)).cumsum(axis=1)
    np.testing.assert_allclose(
        vmd.decompose_windows(windows, 11)[4], vmd.decompose_windows(windows[4:5], 11)[0], atol=1e-12
    )


def test_thread_count_and_tail_length_do_not_change_values():
    windows = np.random.default_rng(0).normal(size=(70, 64)).cumsum(axis=1)
    assert (
        vmd.decompose_windows(windows, 4, tail_length=5, thread_count=3)
        == vmd.decompose_windows(windows, 4)[..., -5:]
    ).all()


def test_zero_window_has_zero_modes():
    assert not vmd.decompose_windows(np.zeros((1, 64)), 5).any()
