"""Source selection. It is separate from `base`, which every source imports."""

from pathlib import Path

from paperdesk.adapters.base import Source
lazy from paperdesk.adapters.exchange import CcxtSource, create_client
lazy from paperdesk.adapters.files import FileSource
lazy from paperdesk.adapters.https import HttpsSource
lazy from paperdesk.adapters.yahoo import YahooSource


def open_source(scheme: str, base_directory: Path) -> Source:
    """Return the source for `scheme`, the part of a `source` setting before the colon.

    Relative file paths start at `base_directory`. A client library is imported only when its source is
    opened.
    """
    if scheme in ("file", "frame"):
        return FileSource(base_directory)
    if scheme == "https":
        return HttpsSource()
    if scheme == "yahoo":
        return YahooSource()
    return CcxtSource(create_client(scheme))
