"""Files in varied formats parse to the same bars, or raise an error that names the line and the cause."""

import csv
import io
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paperdesk
from paperdesk.adapters import files
from paperdesk.adapters.base import Request
from paperdesk.adapters.files import FileSource
from paperdesk.adapters.tabular.grid import load_file
from paperdesk.adapters.tabular.limits import MAX_BYTES
from paperdesk.config.instruments import ReadOptions
from paperdesk.errors import InputError
from paperdesk.market.bars import OHLCV
from paperdesk.market.calendar import format_days
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    generate_contract_chain,
    write_future,
    write_instrument,
)

DAYS = ["2024-01-12", "2024-01-15"]


def read_bars(path, kind="equity", **options):
    return (
        FileSource(path.parent)
        .fetch_feed(Request(path.name, kind, name="SPY", read_options=ReadOptions(**options)))
        .bars
    )


@pytest.fixture
def read_csv_bars(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "p.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_bars(tmp_path / "p.csv", **options)

    return write_and_read


def get_dated_closes(bars):
    return format_days(bars.days), bars["close"].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "date,close\n2024-01-12,1.5\n2024-01-15,2\n",
        "\ufeffDate,Close\r\n2024-01-12,1.5\r\n2024-01-15,2",
        "date\topen\tclose\r2024-01-12\t\t1.5\r2024-01-15\t\t2\r",
        "date   close\n2024-01-12  1.5\n2024-01-15    2\n",
        "sep=;\nDatum;Kurs\n12.01.24;1,5 €\n15.01.24;2 €\n16.01.24;\n17.01.24;\n",
        "date,close\n24/01/12,1.5\n24/01/15,2\n24/01/16,\n24/01/17,\n",
        "date, close, note\n\n2024-01-15, 2, b;c\n,,\n2024-01-12, 1.5 , a|b\n",
        "date,close\n2024-01-01,null\n2024-01-12,1.5\n2024-01-12,1.5\n2024-01-15,2e0\n2024-01-16,-\n",
        "Prices, daily\nFrom,2024-01-01\nRows,2,Saved,2024-02-01\n\nDay,Last\n"
        "20240112,1.5\n20240115,2\nSource: me",
        "date,close,\n2024-01-12,1.5\n# a note\ndate,close,\n2024-01-15,2\nTotal,35000\n",
        "date,close\n,USD\n2024-01-12,1.5\n2024-01-15,2\n",
        "<TICKER>|<DATE>|<TIME>|<CLOSE>\nSUM|20240112|000000|1.5\nSUM|20240115|000000|2\n",
        'timestamp,4. close\n"Friday, January 12th, 2024",1.5\n15-Jan-2024,2\n',
        ",Close (USD),Close %\n2024-01-12,1.5,3\n2024-01-15,2,33\n",
        "n,when,Last,Settle\n1,1/12/2024 4:00 PM,9,1.5\n2,1/15/2024 4:00 PM,9,2\n",
        "t,o,h,l,c\n1705017600,1,3,1,1.5\n1705276800000000,1,3,1,2\n",
        ",date,px\n0,2024-01-12 16:00 EST,1.5\n1,2024-01-15 16:00 EST,2\n",
        "Date,Value,Close Price (INR)\n2024-01-12,900,1.5\n2024-01-15,900,2\n",
        "date,close\n45303,1.5\n45306,2\n",
        "date,close\n2024-01-12 00:00:00-05:00,1.5\n2024-01-15 00:00:00+09:00,2\n",
        "date,close\n2024-01-12T21:00:00Z,1.5\n2024-01-15T21:00:00Z,2\n",
        "date,close\n2024-01-12T20:00:00-05:00,1.5\n2024-01-15T20:00:00-05:00,2\n",
        "My prices\n2024-01-12,1.5\n2024-01-15,2\n",
        "DATE,GDP\n2024-01-11,.\n2024-01-12,1.5\n2024-01-15,2\n",
        "Date,NAV,spy,LOW\n2024-01-12,7,1.5,8\n2024-01-15,7,2,8\n",
        "Index,QQQ.Close,SPY.Close\n2024-01-12,7,1.5\n2024-01-15,7,2\n",
        "Price,Close,Close,Low\nTicker,QQQ,SPY,QQQ\nDate,,,\n2024-01-12,7,1.5,6\n2024-01-15,7,2,6\n",
        ",SPY,,QQQ,\nDate,Low,Close,Low,Close\n2024-01-12,1,1.5,6,7\n2024-01-15,1,2,6,7\n",
        "Price,Close\nTicker,7203\nDate,\n2024-01-12,1.5\n2024-01-15,2\n",
        "date,ticker,close\n2024-01-12,QQQ,7\n2024-01-12,SPY,1.5\n2024-01-15,SPY,2\n2024-01-16,QQQ,7\n",
        "date,ticker,close\n2024-01-12,FB,1.5\n2024-01-15,META,2\n",
        "2024.01.12,00:00,1.1,3,1,1.5,81234\n2024.01.15,00:00,1.5,3,1,2,51234\n",
        "<DATE>\t<CLOSE>\t<TICKVOL>\n2024.01.12\t1.500\t7\n2024.01.15\t2.000\t7\n",
        "1705017600,1.1,3,1,1.5,90.5,910\n1705276800,1.5,3,1,2,20.5,310\n",
        "<TICKER>,<DTYYYYMMDD>,<CLOSE>\nA,20240112,1.5\nA,20240115,2\n",
        "Local time,Close\n12.01.2024 00:00:00.000 GMT+0100,1.5\n15.01.2024 00:00:00.000 GMT+0100,2\n",
        "date,close,volume\n20240112,1.5,-1\n20240115,2,-1\n",
        "date,close,volume\n2024-01-12, $1.50 , $-   \n2024-01-15, $2.00 ,1.2m\n",
        "time,close\n1705010400,1.5\n1705269600,2\n",
        "time,close\n2024-01-11T17:00:00-06:00,1.5\n2024-01-14T17:00:00-06:00,2\n",
        "date,close\n2024-01-12 00:00:00,1.5\n2024-01-14 23:00:00,2\n",
    ],
)
def test_common_formats_parse_identically(read_csv_bars, text):
    assert get_dated_closes(read_csv_bars(text)) == (DAYS, [1.5, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("date,close\n", "no prices"),
        ("date,close\n2024-01-02,\n", "no prices"),
        ("<html>\n<body>Sorry</body>\n</html>", "no prices"),
        ("date,open,volume\n2024-01-02,1,5\n", "line 1: no column is named close"),
        ("date,close\n2024-02-30,1\n", "line 2: date '2024-02-30' is not a date"),
        ("DATE,GDP\noops,1\n2024-01-02,1\n2024-01-03,1\n", "line 2: date 'oops'"),
        ("2024-13-01,1\n2024-01-02,1\n2024-01-03,1\n", "line 1: .*date"),
        ("date,close\n2024-01-02,1\noops,1\n", "line 3: date 'oops'"),
        (
            "date,close\n25/02/24,1\n26/02/24,1\n27/02/24,1\n28/02/24,1\n31/02/24,1\n",
            "line 6: date '31/02/24'",
        ),
        ("date,close\n19724,1\n", "line 2: date '19724' is not a date"),
        (
            "date,close\n13/01/2024,1\n14/01/2024,1\n01/15/2024,1\n",
            "line 4: .* in the order of the other rows",
        ),
        (
            "date,close\n2024-11-01,1\n2024-12-01,1\n13/01/2024,1\n",
            "line 4: .* differs in format from the first",
        ),
        ("date,close\n2024-01-02 09:30,1\n2024-01-02 09:31,1\n", "line 3: .* intraday"),
        ("time,close\n1704205800,1\n1704209400,2\n", "line 3: .* intraday"),
        ("date,time,close\n2024-01-02,09:30,1\n2024-01-02,09:31,2\n", "line 3: .* intraday"),
        ("date,close\n2024-01-02,1\n2024-01-02,2\n", "line 3: date '2024-01-02' appears twice"),
        ("date,close\n2024-01-02,1,500\n", "line 2: expected 2 values, found 3"),
        ("date,close,volume\n2024-01-02,1,5\n2024-01-03,1", "line 3: expected 3 values, found 2"),
        ('date,close\n2024-01-02,"1\n', "line 2: not valid CSV"),
        ("date;close\n2024-01-02;1.5\n2024-01-03;1,5\n", "line 3: close '1,5' is not a number"),
        (
            "date;close\n2024-01-02;1,5\n2024-01-03;1.5\n",
            "line 3: close '1.5' is not a number with a decimal",
        ),
        ('date,close\n2024-01-02,1.234\n2024-01-03,"1,2"\n2024-01-04,1.235\n', "line 2: .* is ambiguous"),
        ("date,close\n2024-01-02,inf\n", "line 2: close 'inf'"),
        ("date,close\n2024-01-02,1.5%\n", "line 2: close '1.5%'"),
        ("date,close\n2024-01-02,2K\n", "line 2: close '2K'"),
        ("date,close\n2024-01-02,0\n", "line 2: close '0' is not a positive price"),
        ("date,close\n2024-01-02,($5)\n", r"line 2: close '\(\$5\)' is not a positive price"),
        ("date,contract,close\n2024-01-02,CLK24,5\n", 'line 2: .* set kind = "future"'),
        ("date,close,dividends\n2024-01-02,1,0.1\n", 'set prices = "raw"'),
        ("date,close,Dividend Paid\n2024-01-02,1,0.1\n", 'set prices = "raw"'),
        ("date,close,Split Factor\n2024-01-02,1,4\n2024-01-03,1,4\n", "line 2: .* cumulative factor"),
        ("2024-01-12,10,13,9,11,5.5,700\n", "line 1: there is no header"),
        ("date,high,close\n" + "".join(f"2024-0{month}-01,2,1\n" for month in range(1, 6)), "monthly rows"),
    ],
)
def test_invalid_file_error_names_cause(read_csv_bars, text, message):
    with pytest.raises(InputError, match=f"p.csv.*{message}"):
        read_csv_bars(text)


@pytest.mark.parametrize(
    ("text", "setting", "expected"),
    [
        ("date,close\n01/02/2024,1\n", {"date_order": "dmy"}, (["2024-02-01"], [1])),
        ("date,close\n01/02/2024,1\n", {"date_order": "mdy"}, (["2024-01-02"], [1])),
        ("date,close\n24/01/12,1\n24/01/15,2\n", {"date_order": "ymd"}, (DAYS, [1, 2])),
        ('date,close\n2024-01-12,"1,500"\n', {"decimal": "."}, (DAYS[:1], [1500])),
        ('date,close\n2024-01-12,"1,500"\n', {"decimal": ","}, (DAYS[:1], [1.5])),
        ("date;close\n2024-01-12;998\n2024-01-15;1.002\n", {"decimal": ","}, (DAYS, [998, 1002])),
        ("Datum;Schluss\n2024-01-12;13.750\n", {"decimal": ","}, (DAYS[:1], [13750])),
        ("date,close\n2024-01-12,1\n".encode("utf-16"), {"encoding": "utf-16"}, (DAYS[:1], [1])),
        ("date,close\n2024-01-12,£1\n".encode("cp1252"), {"encoding": "cp1252"}, (DAYS[:1], [1])),
        ("date,close\n1704985200,1\n1705244400,2\n", {"timezone": "Asia/Tokyo"}, (DAYS, [1, 2])),
        (
            "date,close\n2024-01-13T01:00Z,1\n2024-01-16T01:00Z,2\n",
            {"timezone": "America/Lima"},
            (DAYS, [1, 2]),
        ),
        ('Datum,Kurs,+/- %\n2024-01-12,"43.145","-0,30%"\n', {"decimal": ","}, (DAYS[:1], [43145])),
        ("Date,A,Date.1,SPY\n2024-01-11,1,2024-01-12,2\n", {"columns": {"date": 3}}, (DAYS[:1], [2])),
        ("date,close,Close\n2024-01-12,1,2\n", {"columns": {"close": 3}}, (DAYS[:1], [2])),
        ("date,bid,ask\n2024-01-12,1,2\n", {"columns": {"close": "Ask"}}, (DAYS[:1], [2])),
        ("2024-01-12,1,2\n", {"columns": {"close": 3}}, (DAYS[:1], [2])),
        ("2024-01-12,11,13,9,10\n2024-01-15,12,13,9,11\n", {"columns": {"close": 2}}, (DAYS, [11, 12])),
        ("2024-01-12,9,13,10,11,5\n", {"columns": {"close": 5}}, (DAYS[:1], [11])),
        ("date,A,B\n2024-01-12,1,2\n", {"symbol": "b"}, (DAYS[:1], [2])),
        ("date,symbol,close\n2024-01-12,A,1\n2024-01-12,B,2\n", {"symbol": "B"}, (DAYS[:1], [2])),
        ("Price,Close,Close\nTicker,A,B\n2024-01-12,1,2\n", {"symbol": "B"}, (DAYS[:1], [2])),
    ],
)
def test_ambiguous_file_error_names_resolving_setting(read_csv_bars, text, setting, expected):
    with pytest.raises(InputError, match=rf"p.csv, line \d: .*read.{next(iter(setting))}"):
        read_csv_bars(text)
    assert get_dated_closes(read_csv_bars(text, **setting)) == expected


def test_tickers_open_and_low_are_not_price_columns(read_csv_bars):
    text = "Date,SPY,QQQ,LOW,OPEN,IWM\n2024-01-12,400,300,200,3,100\n"
    for bars in (read_csv_bars(text), read_csv_bars(text, columns={"close": "SPY"})):
        assert bars["close"][0] == 400 and np.isnan([bars["open"], bars["low"]]).all()


def test_evening_sessions_belong_to_next_day_in_any_timezone(read_csv_bars):
    for zone in ("UTC", "America/New_York", "Asia/Tokyo"):
        assert get_dated_closes(
            read_csv_bars("time,close\n1705010400,1.5\n1705269600,2\n", timezone=zone)
        ) == (DAYS, [1.5, 2])
    tel_aviv = read_csv_bars("date,close\n2024-01-11 17:25,1\n2024-01-14 17:25,2\n")
    assert format_days(tel_aviv.days) == ["2024-01-11", "2024-01-14"]


def test_settlement_outside_range_and_percent_rate_are_accepted(read_csv_bars):
    assert read_csv_bars("date,high,low,close\n2024-01-12,10,9,11\n")["close"][0] == 11
    assert read_csv_bars("date;rate\n2024-01-12;\u22120,25 %\n", kind="rate")["close"][0] == -0.25


def build_zoned_formatter(zone, hour):
    return lambda day: datetime.combine(day, time(hour), ZoneInfo(zone)).isoformat()


def build_epoch_formatter(per_second):
    return lambda day: str(int(datetime.combine(day, time(), UTC).timestamp()) * per_second)


FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%d-%b-%y"]
FORMATS += ["%y-%m-%d"]
FORMATS += ["%b %d, %Y", "%A, %d %B %Y", "%m/%d/%Y 04:00 PM"]
DATE_WRITERS = [lambda day, form=form: day.strftime(form) for form in FORMATS]
DATE_WRITERS += [
    build_epoch_formatter(1),
    build_epoch_formatter(1000),
    build_zoned_formatter("Asia/Tokyo", 0),
    build_zoned_formatter("America/New_York", 16),
]
TITLES = [
    ["date", *OHLCV],
    ["DATE", "OPEN", "HIGH", "LOW", "CLOSE", "VOL"],
    ["Timestamp", "Open", "High", "Low", "Close/Last", "Volume"],
    ["Datum", "Erster", "Hoch", "Tief", "Schlusskurs", "Volumen"],
    ["Date", "Open", "High", "Low", "Price", "Vol."],
]


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_random_bars_in_random_formats_round_trip(tmp_path, random):
    first = date(1995, 1, 1) + timedelta(random.randrange(10_000))
    bars = generate_bars(random.randrange(1000), first, first + timedelta(45)) * random.choice([0.1, 1, 500])
    bars = bars.round(decimals := random.choice([2, 4])).assign(
        volume=[random.randrange(1, 10**6) * 10 for _ in bars.index]
    )
    point, group = random.choice([(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\xa0")])
    currency_format, write_date = random.choice(["{}", "${}", "{} €", "USD {}"]), random.choice(DATE_WRITERS)

    def format_number(value, decimals):
        return f"{value:,.{decimals}f}".translate({ord(","): group, ord("."): point})

    volume = random.choice(
        [lambda value: format_number(value, 0), lambda value: format_number(value / 1000, 2) + "K"]
    )
    body = [
        [
            write_date(day.date()),
            *(currency_format.format(format_number(price, decimals)) for price in prices),
            volume(volume_value),
            "x",
        ]
        for day, *prices, volume_value in bars.itertuples()
    ][:: random.choice([1, -1])]
    table, order = [[*random.choice(TITLES), "Note"], *body], random.sample(range(7), 7)
    table = [[row[index] for index in order] for row in table]
    table.insert(random.randrange(1, len(table)), random.choice([[], [""] * 7]))
    preamble = random.choice([[], [["Prices of a fund"], []], [["Saved", "2024-01-05"], ["Currency", "USD"]]])
    text = io.StringIO(newline="")
    csv.writer(
        text,
        delimiter=random.choice(",;\t|"),
        lineterminator=random.choice(["\n", "\r\n"]),
        quoting=random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows([*preamble, *table, *random.choice([[], [["Source: a vendor"]]])])
    (tmp_path / "p.csv").write_bytes(text.getvalue().encode(random.choice(["utf-8", "utf-8-sig"])))

    actual = read_bars(tmp_path / "p.csv")
    assert format_days(actual.days) == bars.index.strftime("%F").tolist()
    assert {name: actual[name].tolist() for name in OHLCV} == bars.to_dict("list")


def test_real_vendor_exports_parse(data):
    for name, *expected in pd.read_csv(data / "wild/expected.csv").itertuples(index=False):
        days, actual = get_dated_closes(read_bars(data / "wild" / name))
        assert [len(days), days[0], actual[0], days[-1], actual[-1]] == expected, name


FUND = generate_bars(0, "2024-01-01", "2024-03-01").round(3)


def has_same_closes(bars, prices=FUND):
    return get_dated_closes(bars) == (prices.index.strftime("%F").tolist(), prices.close.tolist())


def test_parquet_and_workbook_files_parse(tmp_path):
    FUND.to_parquet(tmp_path / "indexed.parquet")
    FUND.tz_localize("Asia/Tokyo").reset_index().to_parquet(tmp_path / "zoned.parquet")
    FUND.to_excel(tmp_path / "p.xlsx", startrow=2, startcol=1)
    for name in ("indexed.parquet", "zoned.parquet", "p.xlsx"):
        assert has_same_closes(read_bars(tmp_path / name)), name
    for name in ("bad.parquet", "bad.xlsx", "bad.xls"):
        (tmp_path / name).write_text("date,close")
        with pytest.raises(InputError, match=f"{name}: .*read"):
            read_bars(tmp_path / name)


@pytest.mark.parametrize("fields", [["close"], ["close", "open"]])
@pytest.mark.parametrize("tickers_first", [False, True])
def test_merged_workbook_titles_apply_to_all_spanned_columns(tmp_path, fields, tickers_first):
    bars = FUND[fields]
    wide = pd.concat({"IWM": bars * 2, "QQQ": bars * 3, "SPY": bars}, axis=1, names=["Ticker", "Price"])
    (wide if tickers_first else wide.swaplevel(axis=1).sort_index(axis=1)).to_excel(tmp_path / "p.xlsx")
    assert has_same_closes(read_bars(tmp_path / "p.xlsx"))


def test_workbook_sheets_text_cells_and_percentages_parse(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "p.xlsx"
    for row in [["date", "close"], [date(2024, 1, 12), 1.234], ["15.01.2024", "1,5"]]:
        book.active.append(row)
    book.create_sheet("Read me", 0).append(["Exported", date(2024, 2, 1)])
    book.create_sheet("Rates").append([date(2024, 1, 12), 0.0525])
    book["Rates"]["B1"].number_format = "0.00%"
    book.save(path)
    with pytest.raises(InputError, match=r"set read\.sheet to one of Sheet, Rates"):
        read_bars(path)
    assert get_dated_closes(read_bars(path, sheet="Sheet")) == (DAYS, [1.234, 1.5])
    assert read_bars(path, "rate", sheet="Rates")["close"][0] == 5.25


def test_frames_and_files_give_same_fills(tmp_path):
    crude = generate_contract_chain(
        "CL", "2024-01-01", "2024-03-01", lambda row, contract_index: 70 + row / 10 + contract_index
    )

    def replay_fills(fund, wti):
        instruments = {
            "F": {"kind": "equity", "source": fund},
            "W": {"kind": "future", "root": "CL", "source": wti},
        }
        return paperdesk.replay(build_fixed_weight_config(instruments, {"F": 0.4, "W": 0.5}, cash=1e6)).fills

    wti = write_future(tmp_path, "CL", crude)["source"]
    expected = replay_fills(write_instrument(tmp_path, "F", FUND)["source"], wti)
    assert len(expected) > 2
    by_ticker = pd.concat({"X": FUND * 2, "F": FUND}, axis=1)
    for frame in (
        FUND,
        FUND.reset_index()[::-1],
        FUND.rename_axis(None),
        by_ticker,
        by_ticker.swaplevel(axis=1),
    ):
        assert replay_fills(frame, crude).equals(expected)
    assert replay_fills(FUND.close.rename(None), crude).equals(
        replay_fills(write_instrument(tmp_path, "F", FUND[["close"]])["source"], wti)
    )
    with pytest.raises(InputError, match=r"instruments\.F: the frame, row 1: close '-1' is not a positive"):
        replay_fills(FUND.assign(close=-1), crude)


def test_wide_file_is_read_once_per_cycle(tmp_path, monkeypatch):
    wide = pd.DataFrame({name: FUND.close * multiplier for multiplier, name in enumerate("ABC", 1)})
    reads = []
    monkeypatch.setattr(files, "load_file", lambda *arguments: reads.append(1) or load_file(*arguments))
    config = build_fixed_weight_config(
        dict.fromkeys("ABC", write_instrument(tmp_path, "wide", wide)), dict.fromkeys("ABC", 0.3)
    )
    fills = paperdesk.replay(config).fills
    assert (len(reads), fills.price.tolist()) == (1, wide.loc["2024-01-03"].tolist())


def test_size_limits_are_enforced(tmp_path):
    with (tmp_path / "p.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 10**6)
    with pytest.raises(InputError, match="the size in bytes exceeds the limit of 250,000,000"):
        read_bars(tmp_path / "p.csv")
    instruments = {f"A{number}": {"kind": "equity", "source": "file:p.csv"} for number in range(5001)}
    with pytest.raises(InputError, match="instruments: has 5,001 entries, and the limit is 5,000"):
        paperdesk.replay(build_fixed_weight_config(instruments, {}))
