"""Writing data out: MessagePack messages with NumPy arrays, and atomic file writes. Nothing is pickled."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

_SQLITE_SIDECAR_SUFFIXES = ("-journal", "-wal", "-shm")


def _pack_array(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _unpack_array(_: type, packed: Any) -> np.ndarray:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)


def encode_message(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_pack_array)


def decode_message[T](data: bytes, message_type: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=message_type, dec_hook=_unpack_array)


@contextmanager
def replace_atomically(path: Path, suffix: str = ".partial") -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    The temporary file and its SQLite sidecar files are deleted on exit, and also on entry, in case a killed
    process left them. Concurrent writers of one `path` must therefore hold a lock or differ in `suffix`.
    """
    temporary_path = path.with_name(path.name + suffix)

    def delete_temporary_files() -> None:
        for sidecar_suffix in ("", *_SQLITE_SIDECAR_SUFFIXES):
            with suppress(OSError):
                Path(f"{temporary_path}{sidecar_suffix}").unlink()

    delete_temporary_files()
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        delete_temporary_files()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write `content`, as UTF-8 if it is text. On failure, leave `path` unchanged and raise `OSError`."""
    data = content.encode() if isinstance(content, str) else content
    try:
        # `resolve` writes through a symbolic link instead of replacing it.
        with replace_atomically(path.resolve(), f".{os.urandom(8).hex()}.partial") as temporary_path:
            temporary_path.write_bytes(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
