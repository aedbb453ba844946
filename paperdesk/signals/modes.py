"""The BiLSTM's inputs: for each day, the last samples of the VMD modes of the window ending on that day.

Large batches are decomposed on the GPU if there is one, with the same iteration as in `signals.vmd`.
"""

from itertools import pairwise

import numpy as np
import scipy.fft
import torch
from numpy.lib.stride_tricks import sliding_window_view

from paperdesk.config import models
from paperdesk.market.bars import Bars, Floats
from paperdesk.signals import vmd
from paperdesk.signals.model import Memoizer, compute_uncached
from paperdesk.signals.volatility import MIN_VOLATILITY

# Shorter segments come from live cycles and are never requested again.
_MIN_CACHED_DAYS = 8
# A batch of any size takes about 90,000 kernel launches, in which time one core decomposes this many windows.
_MIN_GPU_WINDOWS = 2000
# At most three copies of a batch exist at once, which is 800 MB.
_MAX_BATCH_COEFFICIENTS = 2**25


def compute_trailing_modes(
    segments: list[tuple[Bars, slice]], params: models.BiLSTMSettings, device: torch.device, memoize: Memoizer
) -> Floats:
    """Return the modes for the rows of all `segments`, concatenated, with shape (rows, lookback, modes)."""
    window, modes, lookback = params.window, params.modes, params.lookback

    def decompose_blocks(blocks: list[Floats]) -> list[Floats]:
        windows = np.concatenate([_build_scaled_windows(prices, window) for prices in blocks])
        if _should_use_gpu(device, len(windows)):
            tails = decompose_on_device(windows, modes, lookback, device)
        else:
            # torch's thread count follows OMP_NUM_THREADS, which is 1 when processes share the cores.
            tails = vmd.decompose_windows(windows, modes, lookback, torch.get_num_threads())
        ends = np.cumsum([len(prices) - window + 1 for prices in blocks])
        return np.split(np.ascontiguousarray(tails.transpose(0, 2, 1)), ends[:-1])

    blocks = [
        bars["index"][start - window + 1 : stop]
        for bars, rows in segments
        for start, stop in pairwise(_find_quarter_boundaries(bars, rows))
    ]
    if all(rows.stop - rows.start < _MIN_CACHED_DAYS for _, rows in segments):
        memoize = compute_uncached
    return np.concatenate(memoize(f"vmd {window} {modes} {lookback}", blocks, decompose_blocks))


def _should_use_gpu(device: torch.device, window_count: int) -> bool:
    return device.type == "cuda" and window_count >= _MIN_GPU_WINDOWS


def _find_quarter_boundaries(bars: Bars, rows: slice) -> list[int]:
    """Return the indices that split `rows` into calendar quarters, so that refits reuse cached quarters."""
    quarters = bars.days[rows].astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) // 3
    return [rows.start, *(rows.start + 1 + np.flatnonzero(np.diff(quarters))).tolist(), rows.stop]


def _build_scaled_windows(prices: Floats, window: int) -> Floats:
    """Return sliding windows of log prices, relative to the last price and divided by daily volatility."""
    windows = sliding_window_view(np.log(prices), window)
    volatility = np.maximum(np.diff(windows).std(axis=1, keepdims=True), MIN_VOLATILITY)
    scaled: Floats = (windows - windows[:, -1:]) / volatility
    return scaled


def decompose_on_device(windows: Floats, modes: int, tail_length: int, device: torch.device) -> Floats:
    """Compute `vmd.decompose_windows` on `device`, transferring only the spectra and the last samples."""
    size = windows.shape[1]
    spectra = torch.tensor(scipy.fft.dct(windows), device=device)
    # torch has no DCT, but the inverse for the last samples is a product with a narrow matrix.
    inverse = torch.tensor(scipy.fft.idct(np.eye(size))[:, -tail_length:], device=device)
    tails = [
        _decompose_spectra(batch, modes) @ inverse
        for batch in torch.split(spectra, _MAX_BATCH_COEFFICIENTS // (modes * size))
    ]
    return torch.cat(tails).cpu().numpy()


def _decompose_spectra(residual: torch.Tensor, modes: int) -> torch.Tensor:
    count, size = residual.shape
    frequencies = residual.new_tensor(vmd.create_frequency_grid(size))
    centers = residual.new_tensor(vmd.create_frequency_grid(modes)).repeat(count, 1)
    mode_spectra, result = (residual.new_zeros((count, modes, size)) for _ in range(2))
    rows = torch.arange(count, device=residual.device)
    for iteration in range(1, vmd.MAX_ITERATIONS + 1):
        change = residual.new_zeros(len(rows))
        for mode in range(modes):
            mode_spectra[:, mode], residual, *terms = vmd.update_mode(
                mode_spectra[:, mode], residual, frequencies, centers[:, mode, None]
            )
            mode_change, power, moment = (term.sum(dim=1) for term in terms)
            change += mode_change
            centers[:, mode] = torch.where(power > 0, moment / power, centers[:, mode])
        # Each window leaves the batch on convergence, so its result does not depend on the other windows.
        is_finished = vmd.has_converged(change, size) | (iteration == vmd.MAX_ITERATIONS)
        if is_finished.any():
            result[rows[is_finished]] = mode_spectra[is_finished].take_along_dim(
                centers[is_finished].argsort()[..., None], dim=1
            )
            remaining = (~is_finished).nonzero()[:, 0]
            rows, mode_spectra, residual, centers = (
                rows[remaining],
                mode_spectra[remaining],
                residual[remaining],
                centers[remaining],
            )
        if not len(rows):
            break
    return result
