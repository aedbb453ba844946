"""Device selection and conversion between NumPy weights and torch modules."""

import os
from typing import Any

import torch
from numpy.typing import NDArray

from paperdesk.errors import InputError
from paperdesk.signals.model import Weights


def select_device(setting: str) -> torch.device:
    """Resolve the `device` setting. Raise InputError if it names an unavailable CUDA device."""
    # torch requires this variable for deterministic LSTM training on a GPU.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f'device = "{setting}", but torch finds no such CUDA device')
    return device


def extract_weights(network: torch.nn.Module) -> Weights:
    return {name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()}


def load_state[Network: torch.nn.Module](network: Network, weights: Weights) -> Network:
    """Load `weights` into `network`, preserving its device and dtype."""
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return network


def prepare_for_inference[Network: torch.nn.Module](
    network: Network, weights: Weights, device: torch.device
) -> Network:
    """Load `weights` as float64, so that batch size and device affect results far less than rounding."""
    return load_state(network, weights).to(device, torch.float64).eval().requires_grad_(False)


def to_float32(array: NDArray[Any]) -> torch.Tensor:
    return torch.tensor(array, dtype=torch.float32)
