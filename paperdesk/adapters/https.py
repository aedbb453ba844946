"""The source for a CSV file at an HTTPS URL.

The expanded URL stays inside `_download_content`. Messages name the URL as configured, and never quote the
HTTP client or a response header, since either can contain a secret or a redirect's target.
"""

import os
import re
from http import HTTPStatus
from urllib.parse import quote, unquote

from curl_cffi import CurlECode, CurlError, CurlOpt
from curl_cffi.curl import CURL_WRITEFUNC_ERROR
from curl_cffi.requests import Session

from paperdesk.adapters.base import Feed, RateLimitError, Request, call_with_retries
from paperdesk.adapters.files import build_feed
from paperdesk.adapters.tabular.grid import load_csv
from paperdesk.adapters.tabular.limits import check_limit
from paperdesk.errors import InputError, SourceUnavailableError
from paperdesk.logs import register_secret

MAX_RESPONSE_BYTES = 50_000_000
"""The limit on a response body, after decompression."""
TIMEOUT_SECONDS = 30
"""The limit on one attempt, from connecting to the last byte, including redirects."""

_MAX_REDIRECTS = 5
_VARIABLE_PATTERN = re.compile(r"\$\{([^}]*)\}")


class HttpsSource:
    def fetch_feed(self, request: Request) -> Feed:
        url = f"https:{request.symbol}"
        secrets = _read_secrets(url)
        if url not in request.cache:
            request.cache[url] = call_with_retries(lambda: _download_content(url, secrets))
        content = request.cache[url]
        encoding = request.read_options.encoding
        try:
            if (url, encoding) not in request.cache:
                request.cache[url, encoding] = load_csv(url, content, encoding)
            return build_feed(request.cache[url, encoding], request)
        except InputError:
            # The reader's errors quote parts of cells, which replacing the whole secret would miss.
            text = unquote(content.decode(encoding, "replace")).lower()
            if not any(_get_longest_word(secret) in text for secret in secrets.values()):
                raise
        raise InputError(
            f"{url}: the response is not a readable price table, and is not shown because it repeats a "
            f"secret; check {', '.join(secrets)}, or download the file and check it as a file: source"
        )


def _read_secrets(url: str) -> dict[str, str]:
    """Return the value of each environment variable that `url` names."""
    secrets = {name: os.environ.get(name, "") for name in _VARIABLE_PATTERN.findall(url)}
    for name, value in secrets.items():
        if not value:
            raise InputError(f"{url}: the environment variable {name} is empty or not set; set it")
        register_secret(value)
    return secrets


def _get_longest_word(secret: str) -> str:
    """Return the longest alphanumeric part of `secret` in lowercase, which JSON and HTML leave unescaped."""
    return max(re.split(r"[^a-z0-9]", unquote(secret).lower()), key=len)


def _download_content(url: str, secrets: dict[str, str]) -> bytes:
    """Return the response body. Raise `SourceUnavailableError` if a retry may succeed, else `InputError`."""
    content = bytearray()

    def append_chunk(chunk: bytes) -> int:
        content.extend(chunk)
        return len(chunk) if len(content) <= MAX_RESPONSE_BYTES else CURL_WRITEFUNC_ERROR

    expanded_url = _VARIABLE_PATTERN.sub(lambda match: quote(os.fsencode(secrets[match[1]]), safe=""), url)
    try:
        # A redirect to plain HTTP could send the secret unencrypted.
        with Session(curl_options={CurlOpt.REDIR_PROTOCOLS_STR: "https"}) as session:
            status = session.get(
                expanded_url,
                timeout=TIMEOUT_SECONDS,
                max_redirects=_MAX_REDIRECTS,
                content_callback=append_chunk,
                quote=False,
            ).status_code
    except CurlError as error:
        failure = CurlECode(error.code).name.lower().replace("_", " ")
    except ValueError:
        raise InputError(f"{url}: not a valid URL") from None
    else:
        _check_status(url, status)
        return bytes(content)
    check_limit(url, "response size in bytes", len(content), MAX_RESPONSE_BYTES)
    raise SourceUnavailableError(f"{url}: the request failed: {failure}")


def _check_status(url: str, status: int) -> None:
    message = f"{url}: the server returned HTTP {status}"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        raise RateLimitError(f"{message} (rate limit)")
    if 400 <= status < 500 and status != HTTPStatus.REQUEST_TIMEOUT:
        raise InputError(f"{message}; check the URL and its credentials")
    if status != HTTPStatus.OK:
        raise SourceUnavailableError(message)
