"""Vendors' layouts, stated currencies, unfinished files, and the remedies that the reader's errors name."""

import os
import time

import pytest

from paperdesk.adapters.base import Request
from paperdesk.adapters.files import WRITE_TIMEOUT_SECONDS, FileSource
from paperdesk.config.instruments import ReadOptions
from paperdesk.errors import InputError
from paperdesk.market.bars import OHLCV
from paperdesk.market.calendar import format_days

DESK = """start = 2024-01-02
[instruments.A]
kind = "equity"
source = "file:p.csv"
[books.main]
strategy = "buy-and-hold"
"""


@pytest.fixture
def read_feed(tmp_path):
    def write_and_read(text, kind="equity", name="A", prices=None, **options):
        (tmp_path / "p.csv").write_text(text)
        request = Request("p.csv", kind, prices=prices, name=name, read_options=ReadOptions(**options))
        return FileSource(tmp_path).fetch_feed(request)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "日期,股票代码,开盘,收盘,最高,最低,成交量,成交额\n2024-01-02,600000,100,100.5,101,99,900,90450\n",
        "日付,始値,高値,安値,終値,出来高\n2024/01/02,100,101,99,100.5,900\n",
        "날짜,시가,고가,저가,종가,거래량\n2024-01-02,100,101,99,100.5,900\n",
        "Time,Open,High,Low,Latest,Change,%Change,Volume\n2024-01-02,100,101,99,100.5,1,+1.0%,900\n",
        *(
            "Sample Corp | Price History;;;;;;\nPrice;Volume;%Volume;Count;%Count;;\n"
            + "116.00 - 118.00;1.000;11,11%;1;11,11%;;\n" * range_count
            + "Price;;;Volume;;;\nHigh;113,00;08-Jan-2024;Max;1.800;08-Jan-2024;\n"
            "Low;100,00;02-Jan-2024;Min;1.800;02-Jan-2024;\nAvg (Close);106,30;;Avg;1.800;;\n"
            "SMPL.O History     Daily;;;;;;\nExchange Date;Close;Net;Open;Low;High;Volume\n"
            "02-Jan-2024;100,50;+1,00;100,00;99,00;101,00;900\n"
            for range_count in (9, 300)
        ),
    ],
    ids=["akshare", "japanese", "korean", "barchart", "refinitiv", "refinitiv-long-preamble"],
)
def test_vendor_layouts_give_every_field(read_feed, text):
    bars = read_feed(text).bars
    assert format_days(bars.days) == ["2024-01-02"]
    assert [bars[name][0] for name in OHLCV] == [100, 101, 99, 100.5, 900]


@pytest.mark.parametrize(
    ("header", "times", "expected"),
    [
        (
            "snapped_at,price,market_cap,total_volume",
            ["2024-03-03 00:00:00 UTC", "2024-03-04 00:00:00 UTC"],
            (2, 3),
        ),
        ("timestamp,prices,market_caps,total_volumes", ["1709510400000", "1709562180000"], (3, 4)),
        (
            "date,close,market_cap,total_volume",
            ["2024-03-03 00:00:00 UTC", "2024-03-04 00:00:00 UTC"],
            (3, 4),
        ),
    ],
)
def test_midnight_snapshot_is_previous_close(read_feed, header, times, expected):
    text = f"{header}\n{times[0]},102,9000,500\n{times[1]},60,9000,500\n"
    bars = read_feed(text, "crypto").bars
    assert format_days(bars.days) == [f"2024-03-0{day}" for day in expected]
    assert bars["close"].tolist() == [102, 60]


@pytest.mark.parametrize(
    ("text", "currency", "close"),
    [
        ("date,Close (EUR)\n2024-01-02,250\n", "EUR", 250),
        ("date,close_chf\n2024-01-02,250\n", "CHF", 250),
        ("date,Close (NGN)\n2024-01-02,250\n", "NGN", 250),
        ("date,FTSE ALL SHARE\n2024-01-02,250\n", None, 250),
        ("Datum;Kurs [€]\n2024-01-02;250\n", "EUR", 250),
        ("date,close\n,JPY\n2024-01-02,250\n", "JPY", 250),
        ("date,close\n2024-01-02,£250\n", "GBP", 250),
        ("date,close,Currency\n2024-01-02,250,SEK\n", "SEK", 250),
        ("date,Close (GBp)\n2024-01-02,250\n", "GBP", 2.5),
        ("date,Close (GBX)\n2024-01-02,250\n", "GBP", 2.5),
        ("date,EUR/USD\n2024-01-02,250\n", "USD", 250),
        ("date,close,Volume (EUR)\n2024-01-02,$250,5\n", None, 250),
        ("date,Close (NAV)\n2024-01-02,250\n", None, 250),
        ("date,EUR\n2024-01-02,250\n", None, 250),
    ],
)
def test_stated_currency_is_reported(read_feed, text, currency, close):
    feed = read_feed(text)
    assert (feed.currency, feed.bars["close"][0]) == (currency, close)


def test_ticker_is_not_currency(read_feed):
    assert read_feed("Price,Close\nTicker,PHP\n2024-01-02,250\n", name="PHP").currency is None


def test_euro_file_is_refused_in_dollar_book(cli, tmp_path):
    (tmp_path / "p.csv").write_text("date,Close (EUR)\n2024-01-02,100\n2024-01-03,101\n")
    (tmp_path / "desk.toml").write_text(DESK)
    code, _, error = cli("replay", "-c", "desk.toml", "--state", "state")
    assert code == 2 and "EUR" in error and "USD" in error
    (tmp_path / "desk.toml").write_text(f'{DESK}currency = "EUR"\n')
    assert cli("replay", "-c", "desk.toml", "--state", "state")[0] == 0


@pytest.mark.parametrize(
    ("last_row", "is_live", "age_seconds", "expected"),
    [
        ("2024-01-03,1", True, 0, [2]),
        ('2024-01-03,"1', True, 0, [2]),
        ("2024-0", True, 0, [2]),
        ("2024-01-03,1\n", True, 0, [2, 1]),
        ("2024-01-03,1", True, WRITE_TIMEOUT_SECONDS + 1, [2, 1]),
        ("2024-01-03,1", False, 0, [2, 1]),
    ],
)
def test_live_request_skips_recent_unterminated_row(tmp_path, last_row, is_live, age_seconds, expected):
    (tmp_path / "p.csv").write_text(f"date,close\n2024-01-02,2\n{last_row}")
    os.utime(tmp_path / "p.csv", (time.time() - age_seconds,) * 2)
    feed = FileSource(tmp_path).fetch_feed(Request("p.csv", "equity", is_live=is_live))
    assert feed.bars["close"].tolist() == expected


def test_live_desk_stores_row_once_complete(cli, tmp_path):
    (tmp_path / "desk.toml").write_text(DESK)
    options = "-c", "desk.toml", "--state", "state"
    for last_row in ("2024-01-04,1", "2024-01-04,1.9091\n"):
        (tmp_path / "p.csv").write_text(f"date,close\n2024-01-02,1.9\n2024-01-03,1.91\n{last_row}")
        assert cli("run", "--once", *options)[0] == 0
    assert "2024-01-04,A,,,,,1.9091," in cli("export", "bars", *options)[1]


GAINS = "date,close,adj_close,dividends,capital_gains\n2024-01-02,100,50,0,0\n2024-01-03,99,50,8,6\n"


@pytest.mark.parametrize(
    ("text", "remedy", "settings", "expected"),
    [
        (GAINS, "read.columns.dividend = 0", {"columns": {"dividend": 0}}, [100, 99]),
        (GAINS, "read.columns.adj_close = 0", {"columns": {"adj_close": 0}, "prices": "raw"}, [100, 99]),
        (
            "date,close,adj_close\n2024-01-02,1,\n",
            "read.columns.adj_close = 0",
            {"columns": {"adj_close": 0}},
            [1],
        ),
        (
            "date,close,split\n2024-01-02,1,4\n2024-01-03,1,4\n",
            "read.columns.split = 0",
            {"columns": {"split": 0}},
            [1, 1],
        ),
        ("close,n\n5,1704153600\n", "read.columns.date", {"columns": {"date": "n"}}, [5]),
        ("2024-01-02,1,2,3,4,5,6\n", "{ date = 1, close = 5 }", {"columns": {"date": 1, "close": 5}}, [4]),
        (
            "date,close,volume,Volume\n2024-01-02,1,2,3\n",
            "read.columns.volume",
            {"columns": {"volume": 4}},
            [1],
        ),
        ("date,close,dividends\n2024-01-02,1,0.1\n", 'prices = "raw"', {"prices": "raw"}, [1]),
    ],
)
def test_named_remedy_resolves_error(read_feed, text, remedy, settings, expected):
    with pytest.raises(InputError) as error_info:
        read_feed(text)
    assert remedy in str(error_info.value)
    assert read_feed(text, **settings).bars["close"].tolist() == expected


def test_cash_rate_error_names_file_format_instead_of_read_option(cli, tmp_path):
    (tmp_path / "p.csv").write_text("date,close\n2024-01-02,100\n")
    (tmp_path / "desk.toml").write_text(f'cash_rate = "file:rates.csv"\n{DESK}')
    (tmp_path / "rates.csv").write_text("date,rate\n01/02/2024,5\n")
    code, _, error = cli("check", "-c", "desk.toml")
    assert code == 2 and "date,rate" in error and "read." not in error
    (tmp_path / "rates.csv").write_text("date,rate\n2024-01-02,5\n")
    assert cli("check", "-c", "desk.toml")[0] == 0
