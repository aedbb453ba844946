"""Sending messages through Apprise, and heartbeat requests to a monitoring service.

The URLs are secrets, so no error or log line here quotes one.
"""

import hashlib
import logging
import re
from http.client import HTTPException
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import urlopen

lazy import apprise

from paperdesk.config.monitoring import get_alert_urls
from paperdesk.errors import InputError, PaperdeskError
from paperdesk.logs import ALERT_URLS_VARIABLE

_HEARTBEAT_SOCKET_TIMEOUT_SECONDS = 10
# These services render Markdown and mentions even in a body that Apprise sends as plain text.
_MARKDOWN_SERVICES = ("Discord", "Guilded", "Mattermost", "Rocket.Chat", "Zulip", "Revolt")

_TRANSIENT_FAILURE = re.compile(r"error=(408|429|5\d\d)|connection|socket|time(d )?out", re.IGNORECASE)


class DeliveryError(PaperdeskError):
    pass


class PartialDeliveryError(DeliveryError):
    """Some of a channel's recipients refused a message, and the others would receive a retry again."""


class Message(NamedTuple):
    title: str
    body: str
    is_urgent: bool = False


class Channel:
    def __init__(self, url: str, number: int) -> None:
        """`number` is the 1-based position of `url` in the environment variable, for use in messages."""
        # Apprise's warnings quote URLs and tokens.
        logging.getLogger("apprise").propagate = False
        self._apprise = apprise.Apprise(asset=apprise.AppriseAsset(app_id="paperdesk", async_mode=False))
        if not self._apprise.add([url]):
            hint = "; a webhook is json://HOST/PATH, or jsons:// for HTTPS" if url.startswith("http") else ""
            raise InputError(f"{ALERT_URLS_VARIABLE}: URL {number} is not one that Apprise accepts{hint}")
        service = self._apprise[0]
        if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
            # A service that refuses a long message would refuse it at every retry.
            service.overflow_mode = apprise.OverflowMode.SPLIT
        self.service = str(service.service_name)
        self.name = f"channel {number} ({self.service})"
        # The key is stored in the ledger, where a fast hash would allow a dictionary attack on the URL.
        self.key = hashlib.scrypt(url.encode(), salt=b"paperdesk", n=2**14, r=8, p=1, dklen=8).hex()

    def send_message(self, message: Message) -> None:
        body = message.body
        if self.service in _MARKDOWN_SERVICES:
            body = re.sub(r"[\\*_~`|<>\[\]#]", r"\\\g<0>", body).replace("@", "@\N{ZERO WIDTH SPACE}")
        notify_type = "warning" if message.is_urgent else "info"
        # With `body_format="text"`, Apprise escapes the body for services that accept HTML or Markdown.
        result = self._apprise.notify(body, message.title, notify_type, body_format="text")
        if result:
            return
        warnings = [str(entry) for entry in result.logs()]
        status_match = re.search(r"error=(\d{3})", " ".join(warnings))
        reason = f"answered HTTP {status_match[1]}" if status_match else "did not accept the message"
        # Apprise has one result for all recipients of a URL, and logs one warning for each failed request.
        if 0 < len(warnings) < len(self._apprise[0]) and not any(map(_TRANSIENT_FAILURE.search, warnings)):
            raise PartialDeliveryError(f"{self.name} {reason} for some of its recipients")
        raise DeliveryError(f"{self.name} {reason}")


def open_channels() -> list[Channel]:
    return [Channel(url, number) for number, url in enumerate(get_alert_urls(), 1)]


def send_heartbeat(url: str) -> None:
    try:
        urlopen(url, timeout=_HEARTBEAT_SOCKET_TIMEOUT_SECONDS).close()
    except HTTPError as error:
        error.close()
        raise DeliveryError(f"the heartbeat URL answered HTTP {error.code}") from None
    except (OSError, ValueError, HTTPException) as error:
        raise DeliveryError(f"the heartbeat URL did not answer ({type(error).__name__})") from None
