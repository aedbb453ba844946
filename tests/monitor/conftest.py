from contextlib import closing

import pytest

from tests.monitor.helpers import Webhook


@pytest.fixture
def webhook(monkeypatch):
    with closing(Webhook()) as server:
        monkeypatch.setenv("PAPERDESK_ALERT_URLS", server.url)
        yield server
