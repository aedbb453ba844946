"""An always-on paper-trading daemon for daily bars."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paperdesk.engine.api import Results, replay
    from paperdesk.errors import PaperdeskError
    from paperdesk.market.targets import KEEP, Target
    from paperdesk.portfolio.strategy import Strategy
    from paperdesk.portfolio.view import View
    from paperdesk.research.api import Sweep, audit, sweep

__all__ = [
    "KEEP",
    "PaperdeskError",
    "Results",
    "Strategy",
    "Sweep",
    "Target",
    "View",
    "audit",
    "replay",
    "sweep",
]

# Imported on first use, so that `paperdesk status` does not load pandas. This module must stay importable on
# Python 3.12, which has no `lazy import`.
_MODULE_BY_NAME = {
    "KEEP": "market.targets",
    "PaperdeskError": "errors",
    "Results": "engine.api",
    "Strategy": "portfolio.strategy",
    "Sweep": "research.api",
    "Target": "market.targets",
    "View": "portfolio.view",
    "audit": "research.api",
    "replay": "engine.api",
    "sweep": "research.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'paperdesk' has no attribute {name!r}")
    return getattr(import_module(f"paperdesk.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
