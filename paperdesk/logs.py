"""Structured logging through the standard `logging` module, so that a host program can configure it."""

import logging
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import quote, quote_plus, unquote

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger

ALERT_URLS_VARIABLE = "PAPERDESK_ALERT_URLS"
HEARTBEAT_URL_VARIABLE = "PAPERDESK_HEARTBEAT_URL"
DASHBOARD_TOKEN_VARIABLE = "PAPERDESK_DASHBOARD_TOKEN"
MAX_LOG_LINES = 200

_SECRET_VARIABLES = (
    ALERT_URLS_VARIABLE,
    HEARTBEAT_URL_VARIABLE,
    DASHBOARD_TOKEN_VARIABLE,
    "PAPERDESK_REDIS_URL",
)
# The parts of a URL that libraries may quote separately: a password, and any text long enough to be a key.
_SECRET_PARTS = re.compile(r":([^:/@]{6,})@|([\w%-]{16,})")
_URL_SEPARATOR = re.compile(r"[,;]*\s[\s,;]*|[,;]+(?=\w+://|$)")
_URL = re.compile(r"""(?<=\w://)[^\s"'<>\\]+""")
# In any URL: a password, and a path segment that is long and mixes digits with letters of both cases.
_URL_CREDENTIALS = re.compile(
    r"(?:^[^/:@]*:(?P<password>[^/@]+)(?=@))|/(?=[\w:-]*\d)(?=[\w:-]*[a-z])(?=[\w:-]*[A-Z])(?P<key>[\w:-]{20,})"
)
# HTTP clients quote a query without its host, so this pattern does not require a whole URL.
_QUERY_PARAMETER = re.compile(r"""(?<=[?&])([\w.-]+)=(?!\$\{|\[secret\])([^\s"'<>\\&#)]+)""")
_SECRET_PARAMETER_NAME = re.compile(
    r"key|token|secret|pass|pwd|auth|sig|credential|crumb|app_?id", re.IGNORECASE
)
_MIN_SECRET_LENGTH = 8
_MIN_UNNAMED_KEY_LENGTH = 16
_REDACTED = "[secret]"
_registered_secrets: list[str] = []
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
_MAX_LINE_LENGTH = 4000
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


@cache
def _get_logger() -> Any:
    import structlog

    return structlog.wrap_logger(
        logging.getLogger("paperdesk"),
        processors=[structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs],
        wrapper_class=structlog.stdlib.BoundLogger,
    )


class _LazyLogger:
    """Imports structlog on first use. The import would take a fifth of the time of `status`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_get_logger(), name)


log = cast("BoundLogger", _LazyLogger())


def split_urls(text: str) -> list[str]:
    """Split at whitespace, and at a comma or semicolon before a scheme. A URL may contain other commas."""
    return [url for url in _URL_SEPARATOR.split(text) if url]


def register_secret(value: str) -> None:
    """Redact `value` from now on, unless it is so short that it would match ordinary text."""
    if len(value) >= _MIN_SECRET_LENGTH and value not in _registered_secrets:
        _registered_secrets.extend([value, quote(value, safe=""), quote_plus(value)])


def redact_secrets(text: str) -> str:
    """Replace the known secrets and the keys in URLs, which a library's error or a strategy may quote."""
    return create_redactor()(text)


def create_redactor() -> Callable[[str], str]:
    """Return a function equivalent to `redact_secrets` that reads the environment only once."""
    secrets = list(_registered_secrets)
    for variable in _SECRET_VARIABLES:
        for secret in split_urls(os.environ.get(variable, "")):
            credentials = [password or key for password, key in _SECRET_PARTS.findall(secret)]
            secrets += [secret, *credentials, *map(unquote, credentials)]

    def redact_text(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, _REDACTED)
        text = _URL.sub(lambda url: _URL_CREDENTIALS.sub(_redact_credential, url[0]), text)
        return _QUERY_PARAMETER.sub(_redact_query_parameter, text)

    return redact_text


def _redact_credential(match: re.Match[str]) -> str:
    return match[0].removesuffix(match["password"] or match["key"]) + _REDACTED


def _redact_query_parameter(match: re.Match[str]) -> str:
    name, value = match.groups()
    is_secret = _SECRET_PARAMETER_NAME.search(name) or len(value) >= _MIN_UNNAMED_KEY_LENGTH
    return f"{name}={_REDACTED}" if is_secret else match[0]


def format_line(text: str) -> str:
    """Return `text` as one line of bounded length, with control characters and lone surrogates escaped."""
    text = text[:_MAX_LINE_LENGTH]
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class LogLine(NamedTuple):
    time: str
    level: str
    message: str


class LogBuffer(logging.Handler):
    """Buffers the last `MAX_LOG_LINES` lines until `drain_lines` is called."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[LogLine] = deque(maxlen=MAX_LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        fields = [f"{key}={value}" for key, value in vars(record).items() if key not in _STANDARD_FIELDS]
        message = format_line(redact_secrets("  ".join([record.getMessage(), *fields])))
        timestamp = time.strftime(_TIME_FORMAT, time.gmtime(record.created))
        self._lines.append(LogLine(timestamp, record.levelname.lower(), message))

    def drain_lines(self) -> list[LogLine]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` on each write, because an active progress bar replaces it."""

    def __init__(self) -> None:
        super().__init__()
        self._is_terminal = sys.stderr.isatty()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"{redact_secrets(self._formatter.format(record))}\n")
        except Exception:
            self.handleError(record)

    @cached_property
    def _formatter(self) -> logging.Formatter:
        import structlog

        renderers: list[structlog.typing.Processor] = (
            # The default traceback formatter prints local variables, which may contain secrets.
            [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
            if self._is_terminal
            else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        )
        return structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                structlog.stdlib.add_log_level,
                structlog.stdlib.ExtraAdder(),
                structlog.processors.TimeStamper(fmt=_TIME_FORMAT),
            ],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *renderers],
        )


def configure_logging() -> None:
    """Log to stderr: plain text on a terminal, and JSON lines otherwise."""
    logging.basicConfig(handlers=[_StderrHandler()], level=logging.WARNING, force=True)
    logging.getLogger("paperdesk").setLevel(logging.INFO)
    logging.captureWarnings(True)


ProgressCallback = Callable[[str, float], None]
"""Receives a task's description and its completed fraction. A fraction of 1 ends the task."""
DetailCallback = Callable[[str], None]
"""Receives a detail of the current task."""


def ignore_progress(description: str, fraction_done: float) -> None:
    pass
