"""CUDA hosts run this directory on Python 3.12: `pytest tests/cuda -m cuda --confcutdir=tests/cuda`."""


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: requires a GPU, and is skipped without one")
