"""Hashes that identify the package's source and the libraries that affect results."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent
_MODEL_LIBRARIES = ("numba", "numpy", "scikit-learn", "scipy", "stable-baselines3", "TA-Lib", "torch")


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@cache
def get_source_hash() -> str:
    """Return a hash of the whole package's source. A worker and its daemon must have the same one."""
    paths = sorted(path for pattern in ("*.py", "*.sql") for path in _PACKAGE_DIRECTORY.rglob(pattern))
    return compute_digest(b"\0".join(path.read_bytes() for path in paths))


@cache
def get_model_version() -> str:
    """Return the source hash and the versions of the libraries that fit and run models."""
    return " ".join([get_source_hash(), *map(version, _MODEL_LIBRARIES)])


@cache
def get_release_id() -> str:
    """Return the name under which this code writes a ledger: its version and a hash of code and libraries."""
    code = f"{get_model_version()} {version('pandas')}"
    return f"{version('paperdesk')}+{compute_digest(code.encode())[:12]}"


@cache
def get_software_hash() -> str:
    """Return a hash of everything that affects a sweep's trial, equal on every machine of a cluster."""
    # A local version label, such as torch's "+cu130", names a build of the same release.
    releases = [version(name).partition("+")[0] for name in (*_MODEL_LIBRARIES, "pandas")]
    return compute_digest(" ".join([get_source_hash(), *releases]).encode())
