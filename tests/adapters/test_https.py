"""HTTPS sources, against a TLS server on loopback."""

import gzip
import ipaddress
import ssl
import threading
import traceback
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from paperdesk.adapters import https
from paperdesk.adapters.base import MAX_ATTEMPTS, RateLimitError, Request
from paperdesk.errors import InputError, PaperdeskError, SourceUnavailableError
from paperdesk.market.calendar import format_days
from tests.loopback import Server

SECRET = "Zq7xW9kP/4m+T2&v=é"
SECRET_PREFIX = "zq7x"
PRICES = "date,close\n2024-01-02,100\n2024-01-03,101\n2024-01-04,102\n"
FRED = "observation_date,DTB3\n2024-01-02,5.25\n2024-01-03,\n2024-01-04,5.125\n"
ECB = (
    "KEY,FREQ,CURRENCY,CURRENCY_DENOM,EXR_TYPE,EXR_SUFFIX,TIME_PERIOD,OBS_VALUE,OBS_STATUS,OBS_CONF,"
    "OBS_PRE_BREAK,OBS_COM,TIME_FORMAT,BREAKS,COLLECTION,COMPILING_ORG,DISS_ORG,DOM_SER_IDS,PUBL_ECB,PUBL_MU,"
    "PUBL_PUBLIC,UNIT_INDEX_BASE,COMPILATION,COVERAGE,DECIMALS,NAT_TITLE,SOURCE_AGENCY,SOURCE_PUB,TITLE,"
    "TITLE_COMPL,UNIT,UNIT_MULT\r\n"
) + "".join(
    f"EXR.D.USD.EUR.SP00.A,D,USD,EUR,SP00,A,{observation},F,,,P1D,,A,,,,,,,,,,4,,4F0,,US dollar/Euro,"
    '"ECB reference exchange rate, US dollar/Euro, 2:15 pm (C.E.T.)",USD,0\r\n'
    for observation in ("2024-01-02,1.125,A", "2024-01-03,,H", "2024-01-04,1.2345,A")
)
ECB_RATE = "KEY,FREQ,BENCHMARK_ITEM,DATA_TYPE_EST,TIME_PERIOD,OBS_VALUE\r\n" + "".join(
    f"EST.B.EU000A2X2A25.WT,B,EU000A2X2A25,WT,{observation}\r\n"
    for observation in ("2024-01-02,-0.555", "2024-01-04,3.125")
)
TIINGO = (
    "date,close,high,low,open,volume,adjClose,adjHigh,adjLow,adjOpen,adjVolume,divCash,splitFactor\n"
    "2024-01-02,200.0,202.0,196.0,198.0,1000,99.0,99.99,97.02,98.01,2000,0.0,1.0\n"
    "2024-01-03,198.0,200.0,196.0,197.0,1000,99.0,100.0,98.0,98.5,2000,2.0,1.0\n"
    "2024-01-04,100.0,101.0,98.0,99.0,2000,100.0,101.0,98.0,99.0,2000,0.0,2.0\n"
)


def write_certificate(path):
    """Write a self-signed certificate for 127.0.0.1 and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=loopback")
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    key_bytes = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    path.write_bytes(certificate.public_bytes(Encoding.PEM) + key_bytes)


class Handler(BaseHTTPRequestHandler):
    """Sends `server.responses[path]`: a status, a body or an iterator of chunks, and headers."""

    def do_GET(self):
        self.server.requests.append(self.path)
        status, body, headers = self.server.responses[self.path.partition("?")[0]]
        body = body.encode() if isinstance(body, str) else body
        if isinstance(body, bytes):
            headers, body = {"Content-Length": len(body)} | headers, [body]
        with suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in body:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    certificate_path = tmp_path_factory.mktemp("tls") / "server.pem"
    write_certificate(certificate_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TOKEN", SECRET)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests = []
        server.responses = {}
        server.url = f"https://127.0.0.1:{server.server_port}/prices?token=${{TOKEN}}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch_feed(server, body, status=200, headers=frozendict(), kind="equity"):
    server.responses["/prices"] = status, body, dict(headers)
    return https.HttpsSource().fetch_feed(Request(server.url.removeprefix("https:"), kind))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (FRED, [5.25, 5.125]),
        ("DATE,DTB3\n2024-01-02,5.25\n2024-01-03,.\n2024-01-04,5.125\n", [5.25, 5.125]),
        (ECB, [1.125, 1.2345]),
        (ECB_RATE, [-0.555, 3.125]),
    ],
    ids=["fred", "fred-legacy", "ecb-exchange-rate", "ecb-interest-rate"],
)
def test_central_bank_layouts_parse(server, body, expected):
    bars = fetch_feed(server, body, kind="rate").bars
    assert (format_days(bars.days), bars["close"].tolist()) == (["2024-01-02", "2024-01-04"], expected)


def test_tiingo_layout_gives_raw_prices_and_actions(server):
    feed = fetch_feed(server, TIINGO)
    assert (feed.bars["open"].tolist(), feed.bars["close"].tolist()) == ([198, 197, 99], [200, 198, 100])
    assert [(action.kind, action.value) for action in feed.actions] == [("dividend", 2), ("split", 2)]


def test_secret_is_percent_encoded_and_redirect_is_followed(server):
    server.responses["/moved"] = 200, PRICES, {}
    feed = fetch_feed(server, "Moved", 302, {"Location": "/moved"})
    assert feed.bars["close"].tolist() == [100, 101, 102]
    assert server.requests == ["/prices?token=Zq7xW9kP%2F4m%2BT2%26v%3D%C3%A9", "/moved"]


def test_missing_variable_is_named_before_any_request(server, monkeypatch):
    monkeypatch.delenv("TOKEN")
    with pytest.raises(InputError, match="the environment variable TOKEN is empty or not set"):
        fetch_feed(server, PRICES)
    assert server.requests == []


@pytest.mark.parametrize(
    ("status", "error_type", "request_count"),
    [
        (429, RateLimitError, 1),
        (503, SourceUnavailableError, MAX_ATTEMPTS),
        (401, InputError, 1),
        (404, InputError, 1),
    ],
)
def test_status_determines_error_type_and_retries(server, status, error_type, request_count):
    with pytest.raises(PaperdeskError, match=f"HTTP {status}") as error_info:
        fetch_feed(server, PRICES, status)
    assert (error_info.type, len(server.requests)) == (error_type, request_count)


@pytest.mark.parametrize(
    ("body", "status", "headers"),
    [
        (f"Invalid token {SECRET}", 403, {}),
        (f"date,close\n2024-01-02,{'x' * 74}{SECRET}\n2024-01-03,1\n", 200, {}),
        (f"date,a,{quote(SECRET)}\n2024-01-02,1,2\n", 200, {}),
        (f"date,a,{quote(quote(SECRET.upper()))}\n2024-01-02,1,2\n", 200, {}),
        ("", 302, {"Location": f"/prices?token={quote(SECRET)}"}),
        ("", 302, {"Location": f"https://127.0.0.1:{quote(SECRET)}"}),
    ],
    ids=[
        "status",
        "truncated-cell",
        "encoded-title",
        "twice-encoded-title",
        "redirect-loop",
        "invalid-redirect",
    ],
)
def test_error_and_traceback_omit_secret(server, body, status, headers):
    with pytest.raises(PaperdeskError, match=r"token=\$\{TOKEN\}") as error_info:
        fetch_feed(server, body, status, headers)
    assert SECRET_PREFIX not in "".join(traceback.format_exception(error_info.value)).lower()


def test_parse_error_names_line(server):
    with pytest.raises(InputError, match=r"\$\{TOKEN\}, line 5: close 'oops' is not a number"):
        fetch_feed(server, f"{PRICES}2024-01-05,oops\n")


def test_redirect_to_plain_http_is_not_followed(server):
    with closing(Server(lambda path, query: (200, PRICES))) as plain_server:
        with pytest.raises(SourceUnavailableError, match="unsupported protocol"):
            fetch_feed(server, "", 302, {"Location": plain_server.rewrite_url(server.url)})
        assert plain_server.requests == []


def test_untrusted_certificate_is_rejected(server, tmp_path, monkeypatch):
    write_certificate(tmp_path / "other.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "other.pem"))
    with pytest.raises(SourceUnavailableError, match="peer failed verification"):
        fetch_feed(server, PRICES)
    assert server.requests == []


def test_truncated_response_is_rejected(server):
    with pytest.raises(SourceUnavailableError, match="the request failed"):
        fetch_feed(server, PRICES[:-2], headers={"Content-Length": len(PRICES)})


def test_size_limit_applies_after_decompression(server, monkeypatch):
    monkeypatch.setattr(https, "MAX_RESPONSE_BYTES", 100_000)
    with pytest.raises(InputError, match="response size in bytes exceeds the limit of 100,000"):
        fetch_feed(server, gzip.compress(b"\n" * 1_000_000), headers={"Content-Encoding": "gzip"})


def test_timeout_covers_whole_response(server, monkeypatch):
    class EndlessBody:
        def __iter__(self):
            while not is_finished.wait(0.01):
                yield b"\n"

    is_finished = threading.Event()
    monkeypatch.setattr(https, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(SourceUnavailableError, match="timedout"):
        fetch_feed(server, EndlessBody())
    is_finished.set()


def test_live_desk_stores_and_prints_no_secret(server, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PAPERDESK_CACHE", str(tmp_path / "cache"))
    server.responses = {"/prices": (200, PRICES, {}), "/rates": (200, FRED, {})}
    (tmp_path / "desk.toml").write_text(
        f'start = 2024-01-02\ncash_rate = "{server.url.replace("prices", "rates")}"\n'
        f'[instruments.A]\nkind = "equity"\nsource = "{server.url}"\nread.date_order = "ymd"\n'
        '[books.main]\nstrategy = "buy-and-hold"\n'
    )
    options = "-c", "desk.toml", "--state", "state"
    results = [cli("run", "--once", "--until", "2024-01-04", *options)]
    server.responses["/prices"] = 200, f"Invalid token {SECRET}", {}
    results += [cli("run", "--once", *options), cli("report", *options), cli("export", "bars", *options)]
    assert [code for code, _, _ in results] == [0, 2, 0, 0]
    assert "2024-01-04,A,,,,,102" in results[-1][1]
    assert SECRET_PREFIX not in str(results).lower()
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert b"Zq7xW9kP" not in path.read_bytes(), path
