"""A disk cache of computed results, keyed by code, settings and input data. Deleting it is always safe."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import platformdirs

from paperdesk.errors import InputError
from paperdesk.logs import log
from paperdesk.market.bars import Floats
from paperdesk.serialization import decode_message, encode_message, write_atomically
from paperdesk.versions import compute_digest, get_model_version

BatchFunction = Callable[[list[Floats]], list[Floats]]

SIZE_VARIABLE = "PAPERDESK_CACHE_MB"
_DEFAULT_MAX_BYTES = 2000 * 10**6
_DIGEST_BYTES = 32
_DISK_BLOCK_BYTES = 4096
_ENTRY_PATTERN = f"{'[0-9a-f]' * 2}/{'[0-9a-f]' * 62}*"
# The size is checked about once per `_CHECK_FRACTION` of the limit written, and cut to `_RETAINED_FRACTION`.
_CHECK_FRACTION = 0.02
_RETAINED_FRACTION = 0.8


@dataclass(frozen=True)
class Cache:
    directory: Path | None
    """None disables the cache."""
    scope: Callable[[], str] = get_model_version
    """Returns the version of the code that computes the entries. Entries of other versions are not read."""
    max_bytes: int = _DEFAULT_MAX_BYTES
    """The size limit. The least recently used entries are deleted to stay below it."""

    @classmethod
    def open_default(cls, scope: Callable[[], str] = get_model_version) -> Self:
        directory = os.environ.get("PAPERDESK_CACHE") or platformdirs.user_cache_dir("paperdesk")
        megabytes = os.environ.get(SIZE_VARIABLE)
        if megabytes and not megabytes.isdecimal():
            raise InputError(f"{SIZE_VARIABLE} is {megabytes!r}; set it to a whole number of megabytes")
        max_bytes = int(megabytes) * 10**6 if megabytes else _DEFAULT_MAX_BYTES
        return cls(Path(directory).absolute(), scope, max_bytes)

    def read_entry(self, key: str) -> bytes | None:
        """Return the data stored under `key`, or None if it is missing, unreadable or corrupt."""
        if self.directory is None:
            return None
        path = self._get_path(self.directory, key)
        with suppress(OSError):
            stored = path.read_bytes()
            # The modification time records the last use. A read-only cache can still be read.
            with suppress(OSError):
                os.utime(path)
            # Without the checksum, a corrupt entry would be stored in a ledger as model weights.
            if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                return stored[_DIGEST_BYTES:]
        return None

    def write_entry(self, key: str, data: bytes) -> None:
        """Store `data` under `key`. A failure is logged and ignored."""
        if self.directory is None:
            return
        path = self._get_path(self.directory, key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, hashlib.sha256(data).digest() + data)
        except OSError as error:
            log.debug("could not write to the cache", reason=str(error))
        # Many processes write, so the entry's hash serves as a random number instead of a shared counter.
        check_interval_bytes = int(self.max_bytes * _CHECK_FRACTION) + 1
        if int(path.name, 16) % check_interval_bytes < len(data) + _DISK_BLOCK_BYTES:
            self._evict_entries(self.directory)

    def delete_entry(self, key: str) -> None:
        """Delete the entry if it exists. Unlike `write_entry`, this works on a full disk."""
        if self.directory:
            with suppress(OSError):
                self._get_path(self.directory, key).unlink()

    def memoize_arrays(self, label: str, arrays: list[Floats], compute: BatchFunction) -> list[Floats]:
        """Return one result per array. `compute` is called at most once, with the uncached arrays."""
        keys = [f"{label} {compute_digest(array.tobytes())}" for array in arrays]
        results = {
            key: decode_message(stored, np.ndarray) for key in keys if (stored := self.read_entry(key))
        }
        if missing := {key: array for key, array in zip(keys, arrays, strict=True) if key not in results}:
            for key, result in zip(missing, compute([*missing.values()]), strict=True):
                self.write_entry(key, encode_message(result))
                results[key] = result
        return [results[key] for key in keys]

    def _evict_entries(self, directory: Path) -> None:
        """Delete the least recently used entries of all scopes. Other files in `directory` are kept."""
        entries = []
        for path in directory.glob(_ENTRY_PATTERN):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, max(status.st_size, _DISK_BLOCK_BYTES), path))
        total_bytes = 0
        for _, size, path in sorted(entries, reverse=True):
            total_bytes += size
            if total_bytes > self.max_bytes * _RETAINED_FRACTION:
                with suppress(OSError):
                    path.unlink()

    def _get_path(self, directory: Path, key: str) -> Path:
        name = compute_digest(f"{self.scope()} {key}".encode())
        return directory / name[:2] / name[2:]
