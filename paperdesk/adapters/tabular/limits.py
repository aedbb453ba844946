"""Size limits, which are checked before a table is expanded in memory."""

import numpy as np

from paperdesk.errors import InputError

MAX_BYTES = 250_000_000
MAX_CELLS = 30_000_000
MAX_WORKBOOK_CELLS = 10_000_000
MAX_LINES = 5_000_000
MAX_LINE_BYTES = 1_000_000
# Real price tables expand about 10 times. A file that unpacks to `_SMALL_FILE_BYTES` may have any ratio.
_MAX_COMPRESSION_RATIO = 100
_SMALL_FILE_BYTES = 1_000_000


def check_limit(location: str, quantity: str, value: int, limit: int) -> None:
    if value > limit:
        raise InputError(
            f"{location}: the {quantity} exceeds the limit of {limit:,}; remove unused rows and columns"
        )


def check_unpacked_size(location: str, unpacked_bytes: int, file_bytes: int) -> None:
    limit = min(MAX_BYTES, max(_SMALL_FILE_BYTES, _MAX_COMPRESSION_RATIO * file_bytes))
    check_limit(location, "unpacked size in bytes", unpacked_bytes, limit)


def check_text_size(location: str, content: bytes) -> None:
    """Check the lines and cells of CSV `content`. The most frequent delimiter counts as the delimiter."""
    start = 0
    while (end := start + MAX_LINE_BYTES + 1) <= len(content):
        line_end = max(content.rfind(b"\n", start, end), content.rfind(b"\r", start, end))
        check_limit(location, "line length in bytes", end - max(line_end + 1, start), MAX_LINE_BYTES)
        start = line_end + 1
    # NumPy counts several times faster than `bytes.count`, and the chunks bound its temporary arrays.
    chunks = np.array_split(np.frombuffer(content, np.uint8), 1 + len(content) // MAX_LINE_BYTES)
    counts = np.sum([[np.count_nonzero(chunk == byte) for byte in b"\r\n,;\t| "] for chunk in chunks], axis=0)
    check_limit(location, "number of lines", max(counts[:2]), MAX_LINES)
    check_limit(location, "number of cells", max(counts[:2]) + max(counts[2:]), MAX_CELLS)
