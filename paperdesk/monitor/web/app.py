"""The dashboard's routes and access control. Nothing here writes to the ledger."""

import gzip
import hmac
import sqlite3
from collections.abc import Awaitable, Callable
from datetime import date as Date
from functools import cache
from urllib.parse import parse_qs

from fastapi import FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST

from paperdesk.config.base import format_unknown_name
from paperdesk.errors import InputError, PaperdeskError
from paperdesk.logs import DASHBOARD_TOKEN_VARIABLE
from paperdesk.monitor.explain import explain_day
from paperdesk.monitor.health import get_health_summary, is_trading_status
from paperdesk.monitor.prometheus import render_metrics
from paperdesk.monitor.snapshot import SnapshotReader
from paperdesk.monitor.web import pages
from paperdesk.monitor.web.book_page import build_book_page
from paperdesk.monitor.web.desk_pages import build_overview_page
from paperdesk.monitor.web.pages import Section

_SECURITY_HEADERS = frozendict(
    {
        # Plotly injects inline styles.
        "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:;"
        " frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }
)
_COOKIE_NAME = "paperdesk"
_YEAR_SECONDS = 365 * 86_400
_MAX_FORM_BYTES = 4096


def create_app(reader: SnapshotReader, host: str, token: str | None) -> FastAPI:
    """Without a `token`, only requests whose Host header is `host` or a loopback name are served."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(GZipMiddleware, compresslevel=4)
    _add_access_control(app, host, token)

    @app.exception_handler(PaperdeskError)
    @app.exception_handler(sqlite3.Error)
    def handle_ledger_error(_: Request, error: Exception) -> Response:
        return HTMLResponse(pages.render_notice(f"The ledger cannot be read: {error}"), 503)

    @app.api_route("/healthz", methods=["GET", "HEAD"])
    def get_health() -> Response:
        with reader.open_snapshot() as snapshot:
            health = get_health_summary(snapshot)
        return JSONResponse(health, 200 if is_trading_status(health["status"]) else 503)

    @app.get("/metrics")
    def get_metrics() -> Response:
        with reader.open_snapshot() as snapshot:
            return Response(render_metrics(snapshot), media_type=CONTENT_TYPE_LATEST)

    @app.get("/static/{name}")
    def get_asset(name: str, request: Request) -> Response:
        if name not in pages.ASSETS:
            return HTMLResponse(pages.render_notice("There is no such file."), 404)
        media_type = "text/css" if name.endswith(".css") else "text/javascript"
        if name != pages.PLOTLY_SCRIPT or "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(pages.ASSETS[name].read_bytes(), media_type=media_type)
        headers = {"Content-Encoding": "gzip", "Cache-Control": f"max-age={_YEAR_SECONDS}, immutable"}
        return Response(_compress_plotly_script(), headers=headers, media_type=media_type)

    @app.get("/")
    def get_overview_page() -> Response:
        with reader.open_snapshot() as snapshot:
            sections = [Section("", build_overview_page(snapshot))]
            return HTMLResponse(pages.render_page(snapshot, ".", sections))

    @app.get("/book")
    def get_book_page(name: str = "") -> Response:
        with reader.open_snapshot() as snapshot:
            book = name or snapshot.books[0]
            if book in snapshot.settings.books:
                section = Section("", build_book_page(snapshot, book))
                status_code = 200
            else:
                section = Section("", [format_unknown_name("book", book, snapshot.settings.books)])
                status_code = 404
            return HTMLResponse(
                pages.render_page(snapshot, "book", [section], selected_book=book), status_code
            )

    @app.get("/explain")
    def get_explain_page(date: str = "", instrument: str = "") -> Response:
        with reader.open_snapshot() as snapshot:
            date = date or snapshot.last_date or snapshot.now.date().isoformat()
            try:
                explanation = explain_day(snapshot, _normalize_date(date), instrument or None)
                sections = [Section("", [explanation.heading])]
                sections += [Section(title, tables) for title, tables in explanation.sections]
                status_code = 200
            except InputError as error:
                sections = [Section("", [str(error)])]
                status_code = 404
            form = {"date": date, "instrument": instrument}
            return HTMLResponse(
                pages.render_page(snapshot, "explain", sections, explain_form=form), status_code
            )

    @app.get("/{name}")
    def get_named_page(name: str) -> Response:
        if name not in pages.PAGE_BUILDERS:
            return HTMLResponse(pages.render_notice("There is no such page."), 404)
        with reader.open_snapshot() as snapshot:
            sections = [Section("", pages.PAGE_BUILDERS[name](snapshot))]
            return HTMLResponse(pages.render_page(snapshot, name, sections))

    return app


def _normalize_date(date: str) -> str:
    try:
        return Date.fromisoformat(date).isoformat()
    except ValueError:
        raise InputError(f"{date!r} is not a date such as 2018-01-02") from None


@cache
def _compress_plotly_script() -> bytes:
    return gzip.compress(pages.ASSETS[pages.PLOTLY_SCRIPT].read_bytes(), 4)


def _matches_secret(candidate: str, secret: str) -> bool:
    return hmac.compare_digest(candidate.encode(), secret.encode())


def _add_access_control(app: FastAPI, host: str, token: str | None) -> None:
    # The cookie holds a value derived from the token, so that the browser never stores the token.
    session_key = hmac.new((token or "").encode(), b"paperdesk dashboard", "sha256").hexdigest()

    async def authenticate_request(request: Request) -> Response | None:
        """Return None if the request may proceed, and otherwise a rejection or the login's response."""
        if token is None:
            # Checking the host prevents DNS rebinding: any site can resolve its own name to 127.0.0.1.
            if request.url.hostname in ("localhost", "127.0.0.1", "::1", host):
                return None
            return HTMLResponse(
                pages.render_notice(f"To use this host name, set {DASHBOARD_TOKEN_VARIABLE}."), 403
            )
        if (
            request.method == "POST"
            and int(request.headers.get("content-length", _MAX_FORM_BYTES)) < _MAX_FORM_BYTES
        ):
            form = parse_qs((await request.body()).decode(errors="replace"))
            if not _matches_secret(form.get("token", [""])[0], token):
                return HTMLResponse(pages.render_notice("The token is incorrect.", has_login_form=True), 401)
            redirect = RedirectResponse(".", 303)
            redirect.set_cookie(
                _COOKIE_NAME, session_key, _YEAR_SECONDS, httponly=True, secure=request.url.scheme == "https"
            )
            return redirect
        if (
            request.url.path == "/static/desk.css"
            or _matches_secret(request.headers.get("authorization", ""), f"Bearer {token}")
            or _matches_secret(request.cookies.get(_COOKIE_NAME, ""), session_key)
        ):
            return None
        login_page = pages.render_notice("This dashboard requires a token.", has_login_form=True)
        return HTMLResponse(login_page, 401, {"WWW-Authenticate": "Bearer"})

    @app.middleware("http")
    async def handle_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response = await authenticate_request(request) or await call_next(request)
        for name, value in _SECURITY_HEADERS.items():
            response.headers.setdefault(name, value)
        return response
