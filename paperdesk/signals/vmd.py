"""Variational mode decomposition (Dragomiretskiy and Zosso, 2014), on DCT coefficients.

VMD mirrors its input before taking a Fourier transform, and that spectrum is the input's DCT times a
fixed phase. With no dual ascent each update scales a frequency by a real number, so the whole
iteration runs on N real coefficients instead of 2N complex ones.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.fft
from numba.extending import register_jitable

from paperdesk.jit import create_jit_decorator
from paperdesk.market.bars import Floats

ALPHA = 2000.0
TOLERANCE = 1e-7
MAX_ITERATIONS = 499

_BATCH_SIZE = 16
_JIT_OPTIONS = {"fastmath": True, "error_model": "numpy"}


def decompose_windows(
    windows: Floats, mode_count: int, tail_length: int | None = None, thread_count: int = 1
) -> Floats:
    """Decompose each row into band-limited modes, lowest frequency first.

    The result has shape (windows, `mode_count`, `tail_length`) and holds the last samples of each mode.
    """
    tail_length = tail_length or windows.shape[1]
    result = np.empty((len(windows), mode_count, tail_length))

    def decompose_batch(start: int) -> None:
        rows = slice(start, start + _BATCH_SIZE)
        spectra = _decompose_spectra(np.ascontiguousarray(scipy.fft.dct(windows[rows])), mode_count)
        result[rows] = scipy.fft.idct(spectra)[..., -tail_length:]

    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(decompose_batch, range(0, len(windows), _BATCH_SIZE)))
    return result


# Both implementations share the next three functions: Numba compiles them for scalars here, and
# `signals.modes` calls them with tensors.


@register_jitable(**_JIT_OPTIONS)  # type: ignore[untyped-decorator]
def create_frequency_grid(count: int) -> Floats:
    """Return `count` evenly spaced frequencies in [0, 0.5) cycles per sample."""
    return np.arange(count, dtype=np.float64) * (0.5 / count)


@register_jitable(**_JIT_OPTIONS)  # type: ignore[untyped-decorator]
def update_mode(
    coefficient: Any, residual: Any, frequency: Any, center: Any
) -> tuple[Any, Any, Any, Any, Any]:
    """Return the new coefficient and residual, and the terms of the change, power and moment sums."""
    target = residual + coefficient
    updated = target / (1 + ALPHA * (frequency - center) ** 2)
    power = updated**2
    return updated, target - updated, (updated - coefficient) ** 2, power, frequency * power


@register_jitable(**_JIT_OPTIONS)  # type: ignore[untyped-decorator]
def has_converged(change: Any, size: int) -> Any:
    return change / (2 * size) <= TOLERANCE


@create_jit_decorator(nogil=True, **_JIT_OPTIONS)
def _decompose_spectra(spectra: Floats, mode_count: int) -> Floats:
    count, size = spectra.shape
    frequencies = create_frequency_grid(size)
    result = np.empty((count, mode_count, size))
    for row in range(count):
        mode_spectra, residual, centers = (
            np.zeros((mode_count, size)),
            spectra[row].copy(),
            create_frequency_grid(mode_count),
        )
        for _ in range(MAX_ITERATIONS):
            change = 0.0
            for mode in range(mode_count):
                spectrum, center = mode_spectra[mode], centers[mode]
                power = moment = 0.0
                for index in range(size):
                    spectrum[index], residual[index], change_term, power_term, moment_term = update_mode(
                        spectrum[index], residual[index], frequencies[index], center
                    )
                    change += change_term
                    power += power_term
                    moment += moment_term
                if power > 0:
                    centers[mode] = moment / power
            if has_converged(change, size):
                break
        result[row] = mode_spectra[np.argsort(centers)]
    return result
