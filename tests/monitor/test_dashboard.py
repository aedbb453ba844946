"""The dashboard over HTTP, and in a real browser."""

import json
import shutil
import socket
import subprocess
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from paperdesk.ledger.database import Ledger
from tests.conftest import skip_or_fail
from tests.helpers import PAPERDESK_COMMAND, read_table, run_cycle, write_config
from tests.monitor.helpers import build_coin_config, fetch_url, serve_dashboard

TOKEN = "a-long-enough-token"
BOOK = 'a <img src=x onerror=alert(1)> <b>"b"</b> %{x} &amp;/../?#'
COIN = "C</script><i>{{7*7}}"
MESSAGE = "<script>alert(2)</script> <a href=x>here</a>"
PAGES = ("", "book", "signals", "alerts", "health", "explain")


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    """A state directory with markup in its names and messages, and no equal-weight book."""
    directory = tmp_path_factory.mktemp("dashboard")
    config = build_coin_config(directory, [BOOK], COIN)
    config["books"][BOOK]["strategy"] = "buy-and-hold"
    for now in ("2024-03-29T01:00Z", "2024-03-30T01:00Z"):
        run_cycle(config, directory / "state", now=now)
    with Ledger.open_if_exists(directory / "state", write=True) as ledger:
        ledger.insert_rows("alerts", [("2024-03-29", BOOK, COIN, "strategy-failed", MESSAGE)])
    return directory / "state"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or skip_or_fail("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """A page of phone size. `errors` collects script errors, blocked resources and dialogs."""
    page = browser.new_page(viewport={"width": 360, "height": 740})
    page.errors = []
    page.request_urls = []
    page.on("pageerror", lambda error: page.errors.append(error))
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("dialog", lambda dialog: (page.errors.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: page.request_urls.append(request.url))
    yield page
    page.close()


def assert_page_is_valid(page):
    page.wait_for_function(
        "() => [...document.querySelectorAll('.chart')].every((chart) => chart.querySelector('svg'))"
    )
    assert page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("main img, main i, main a[href=x], svg a").count() == 0
    assert page.errors == []


def test_pages_fit_phone_escape_names_and_request_no_other_host(state, page):
    with serve_dashboard(state) as url:
        page.goto(url)
        for title in ("Signals", "Alerts", "Health", "Explain", "Desk"):
            page.get_by_role("link", name=title, exact=True).click()
            page.wait_for_load_state()
            assert_page_is_valid(page)
        assert MESSAGE in page.inner_text("main")
        page.locator("a.card").click()
        page.wait_for_url("**/book?*")
        assert_page_is_valid(page)
        assert page.locator(".legendtext").all_text_contents() == [BOOK, "equal weight (benchmark)", "live"]
        assert COIN in page.inner_text("main") and "2 of 89 days were decided live" in page.inner_text("main")
        plotted_values_script = "() => document.querySelector('.chart').data[0].y"
        assert page.evaluate(plotted_values_script) == read_table(state, "equity").equity.tolist()
        page.get_by_role("button", name="1M").click()
        assert len(page.evaluate(plotted_values_script)) == 32
        page.get_by_role("link", name="2024-01-01").click()
        page.wait_for_url("**/explain?*")
        assert "100.00%" in page.inner_text("main")
    assert all(request_url.startswith(url) for request_url in page.request_urls)


def test_open_page_reports_unreachable_server(state, page):
    with serve_dashboard(state) as url:
        page.goto(f"{url}alerts")
    page.evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")
    page.get_by_text("The server is unreachable").wait_for()
    assert page.get_attribute("#health-badge", "class") == "badge bad"


def test_report_is_single_file_with_all_pages(state, page, cli, tmp_path):
    assert cli("report", "--state", state, "-o", "out.html")[:2] == (0, "wrote out.html\n")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto((tmp_path / "out.html").as_uri())
    assert_page_is_valid(page)
    assert len(page.request_urls) == 1
    expected_titles = {
        "Holdings",
        "Sharpe ratio",
        "High-volatility regimes",
        "Monthly returns",
        "Costs",
        "Fills",
        "Alerts",
        "Stages",
    }
    assert expected_titles < set(page.locator("h3").all_inner_texts())
    profit = f"{read_table(state, 'equity').equity.iloc[-1] - 1e6:+,.2f}"
    assert (
        page.locator("section", has_text="P&L by instrument").locator("td.signed").all_inner_texts()
        == [profit] * 2
    )
    assert cli("report", "--state", state, "-o", state / "ledger.sqlite")[0] == 2


def test_token_required_once_per_browser_and_on_each_api_request(state, page, monkeypatch):
    monkeypatch.setenv("PAPERDESK_DASHBOARD_TOKEN", TOKEN)
    with serve_dashboard(state) as url:
        for path in (*PAGES, "healthz", "metrics"):
            code, text = fetch_url(url + path, Authorization="Bearer wrong", Cookie="paperdesk=\xe9")
            assert code == 401 and "2024" not in text
            assert fetch_url(url + path, Authorization=f"Bearer {TOKEN}", Host="desk.example")[0] == 200
        assert fetch_url(url, urlencode({"token": "wrong"}).encode())[0] == 401
        page.goto(url)
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_role("button").click()
        page.get_by_text("Degraded: Strategies").wait_for()
        assert TOKEN not in page.url + page.content() + str(page.context.cookies())


def test_without_token_only_loopback_hosts_served_and_ledger_unchanged(state):
    original_bytes = (state / "ledger.sqlite").read_bytes()
    with serve_dashboard(state) as url:
        assert [fetch_url(url + path)[0] for path in PAGES] == [200] * len(PAGES)
        assert fetch_url(url, Host="localhost:1")[0] == 200 and fetch_url(url, Host="desk.example")[0] == 403
        assert fetch_url(url, b"x")[0] == 405
        unknown_paths = (
            "book?name=no",
            "explain?date=no",
            "explain?instrument=no",
            "static/page.html",
            "docs",
        )
        assert [fetch_url(url + path)[0] for path in unknown_paths] == [404] * len(unknown_paths)
    assert (state / "ledger.sqlite").read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("now", "code", "is_behind"), [("2024-03-30T02:00Z", 200, 0), ("2024-04-02T02:00Z", 503, 1)]
)
def test_healthz_and_metrics(state, now, code, is_behind):
    with serve_dashboard(state, now) as url:
        (status_code, health), (_, text) = fetch_url(f"{url}healthz"), fetch_url(f"{url}metrics")
    assert (status_code, json.loads(health)["last_day"]) == (code, "2024-03-29")
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["paperdesk_behind",] == is_behind and samples["paperdesk_stage_ok", "Strategies"] == 0
    assert samples["paperdesk_equity", BOOK] == read_table(state, "equity").equity.iloc[-1]


@pytest.mark.parametrize("command", ["run", "dashboard"])
def test_public_address_rejected_without_valid_token(tmp_path, cli, command, monkeypatch):
    write_config(tmp_path, build_coin_config(tmp_path) | {"dashboard": {"host": "0.0.0.0"}})
    assert cli(command, "-c", "paperdesk.toml") == (
        2,
        "",
        "paperdesk: a dashboard on 0.0.0.0 needs a token: set PAPERDESK_DASHBOARD_TOKEN\n",
    )
    monkeypatch.setenv("PAPERDESK_DASHBOARD_TOKEN", "short")
    assert "at least 16 characters" in cli(command, "-c", "paperdesk.toml")[2]
    assert not (tmp_path / "paperdesk-state").exists()


def test_busy_port_fails_only_dashboard_command(tmp_path, cli):
    with socket.create_server(("127.0.0.1", 0)) as busy_socket:
        write_config(
            tmp_path, build_coin_config(tmp_path) | {"dashboard": {"port": busy_socket.getsockname()[1]}}
        )
        code, _, err = cli("run", "-c", "paperdesk.toml", "--until", "2024-01-05")
        assert code == 0 and "trading without a dashboard" in err
        assert len(read_table(tmp_path / "paperdesk-state", "days")) == 5
        code, _, err = cli("dashboard", "-c", "paperdesk.toml")
        assert code == 1 and "Address already in use" in err


def test_commands_serve_until_terminated(tmp_path):
    write_config(tmp_path, build_coin_config(tmp_path))
    for command in ("run", "dashboard"):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*PAPERDESK_COMMAND, command], cwd=tmp_path, **pipes) as process:
            try:
                if command == "run":
                    url = next(line["url"] for line in map(json.loads, process.stderr) if "url" in line)
                    next(line for line in process.stderr if "sleeping" in line)
                else:
                    url = process.stdout.readline().strip()
                    assert "sleeping" in fetch_url(f"{url}health")[1]
                assert "2024-03-31" in fetch_url(f"{url}book")[1]
            finally:
                process.terminate()
            process.communicate()
        assert process.returncode == 0
