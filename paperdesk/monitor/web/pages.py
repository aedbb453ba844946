"""HTML rendering of the dashboard's pages and of the single-file report."""

from collections.abc import Sequence
from importlib.metadata import distribution, version
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from paperdesk.market.calendar import format_timestamp
from paperdesk.monitor.health import get_health_summary
from paperdesk.monitor.snapshot import LedgerSnapshot
from paperdesk.monitor.web import desk_pages
from paperdesk.monitor.web.book_page import build_book_page
from paperdesk.monitor.web.desk_pages import Block

_PACKAGE_DIRECTORY = Path(__file__).parent
PLOTLY_SCRIPT = f"plotly-{version('plotly')}.js"
ASSETS = frozendict(
    {
        "desk.css": _PACKAGE_DIRECTORY / "static/desk.css",
        "desk.js": _PACKAGE_DIRECTORY / "static/desk.js",
        # Only Plotly's script is used, so the Python package is never imported.
        PLOTLY_SCRIPT: Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js"))),
    }
)
PAGE_BUILDERS = frozendict(
    signals=desk_pages.build_signals_page,
    alerts=desk_pages.build_alerts_page,
    health=desk_pages.build_health_page,
)

_TEMPLATES = Environment(
    loader=FileSystemLoader(_PACKAGE_DIRECTORY / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["type_name"] = lambda block: type(block).__name__


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]
    anchor: str = ""


def render_page(
    snapshot: LedgerSnapshot, active_tab: str, sections: list[Section], **variables: object
) -> str:
    book_links = {book: f"book?{urlencode({'name': book})}" for book in snapshot.books}
    tabs = {"Desk": "."} | {name.title(): name for name in ("book", *PAGE_BUILDERS, "explain")}
    return _render_sections(snapshot, sections, book_links, tabs, active_tab=active_tab, **variables)


def render_notice(message: str, has_login_form: bool = False) -> str:
    """Return a page that contains no ledger data."""
    return _TEMPLATES.get_template("notice.html").render(message=message, has_login_form=has_login_form)


def render_report(snapshot: LedgerSnapshot) -> str:
    """Return all pages except `explain` as one document, with its assets inlined."""
    anchors = {book: f"book-{number}" for number, book in enumerate(snapshot.books, 1)}
    sections = [
        Section("Desk", desk_pages.build_overview_page(snapshot), "desk"),
        *(
            Section(f"Book {book}", build_book_page(snapshot, book), anchor)
            for book, anchor in anchors.items()
        ),
        *(Section(name.title(), build_page(snapshot), name) for name, build_page in PAGE_BUILDERS.items()),
    ]
    book_links = {book: f"#{anchor}" for book, anchor in anchors.items()}
    tabs = {"Desk": "#desk", "Books": "#book-1"} | {name.title(): f"#{name}" for name in PAGE_BUILDERS}
    inline_assets = {name: path.read_text(encoding="utf-8") for name, path in ASSETS.items()}
    return _render_sections(snapshot, sections, book_links, tabs, inline_assets=inline_assets)


def _render_sections(
    snapshot: LedgerSnapshot,
    sections: list[Section],
    book_links: dict[str, str],
    tabs: dict[str, str],
    **variables: object,
) -> str:
    return _TEMPLATES.get_template("page.html").render(
        {"active_tab": "", "inline_assets": None, "selected_book": None, "explain_form": None} | variables,
        sections=sections,
        book_links=book_links,
        tabs=tabs,
        health=get_health_summary(snapshot),
        is_replay=snapshot.ledger.kind == "replay",
        now=format_timestamp(snapshot.now),
        plotly_script=PLOTLY_SCRIPT,
        instruments=list(snapshot.products),
    )
