"""The settings of alerts and the dashboard. They are not stored in the ledger and may change at any time."""

import os
from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from paperdesk.config.base import StrictModel
from paperdesk.errors import InputError
from paperdesk.logs import ALERT_URLS_VARIABLE, DASHBOARD_TOKEN_VARIABLE, HEARTBEAT_URL_VARIABLE, split_urls

_MIN_TOKEN_LENGTH = 16


def _validate_address(host: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise ValueError('should be an IP address, such as "127.0.0.1" or "0.0.0.0"') from None


class AlertSettings(StrictModel):
    digest: bool = True
    mute: list[str] = Field(default_factory=list)
    """Kinds of alert that are stored but not sent."""


class DashboardSettings(StrictModel):
    enabled: bool = True
    host: Annotated[str, AfterValidator(_validate_address)] = "127.0.0.1"
    port: int = Field(8750, ge=0, le=65535)

    def override_address(self, host: str | None, port: int | None) -> Self:
        """Return a copy with `host` and `port` replaced, where they are not None."""
        overrides = {key: value for key, value in {"host": host, "port": port}.items() if value is not None}
        return self.from_table(self.model_dump() | overrides, "")

    def get_token(self) -> str | None:
        """Return the token, or None. Raise `InputError` if it is too short, or unset off loopback."""
        token = os.environ.get(DASHBOARD_TOKEN_VARIABLE) or None
        if token and len(token) < _MIN_TOKEN_LENGTH:
            raise InputError(
                f"{DASHBOARD_TOKEN_VARIABLE} should have at least {_MIN_TOKEN_LENGTH} characters"
            )
        if not token and not ip_address(self.host).is_loopback:
            raise InputError(f"a dashboard on {self.host} needs a token: set {DASHBOARD_TOKEN_VARIABLE}")
        return token


def get_alert_urls() -> list[str]:
    return list(dict.fromkeys(split_urls(os.environ.get(ALERT_URLS_VARIABLE, ""))))


def get_heartbeat_url() -> str | None:
    url = os.environ.get(HEARTBEAT_URL_VARIABLE) or None
    if url and not url.startswith(("http://", "https://")):
        raise InputError(f"{HEARTBEAT_URL_VARIABLE} should start with https:// or http://")
    return url
