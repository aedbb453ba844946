"""Layout detection: the delimiter, the header and body rows, and the fields that titles name."""

import csv
import re
from functools import lru_cache
from itertools import dropwhile, islice, pairwise, takewhile

from paperdesk.adapters.tabular.cells import is_number
from paperdesk.adapters.tabular.dates import is_date

Rows = dict[int, list[str]]
"""The nonblank rows, by line number."""

SAMPLE_SIZE = 100_000
"""The number of characters examined to detect a text file's format."""

# Ties go to the earlier delimiter, because a comma is more likely to be a decimal mark.
_DELIMITERS = "\t;|, "
_MAX_PREAMBLE_ROWS = 1000
_MAX_HEADER_ROWS = 10
_MAX_TITLE_LENGTH = 200
_SUMMARY = re.compile(r"(total|sum|average|mean|count|highest|lowest)\b", re.IGNORECASE)
# The titles of each field, in groups of decreasing priority separated by "|".
_FIELD_TITLES = {
    "date": "date | datetime timestamp day tradedate tradingdate tradingday observationdate pricedate datum "
    "fecha data opentime dateutc dtyyyymmdd timeperiod snappedat "
    "日期 交易日期 日付 날짜 일자 | time unix epoch ts",
    "symbol": "symbol ticker | instrument 股票代码",
    "contract": "contract pricecontract | contractname contractmonth",
    "forward": "forward",
    "forward_contract": "forwardcontract",
    "carry": "carry",
    "carry_contract": "carrycontract",
    "open": "open | openprice openingprice opening pxopen erster eröffnung eroffnung eröffn ouverture ouv "
    "apertura abertura 开盘 开盘价 開盤 開盤價 始値 시가",
    "high": "high | highprice pxhigh hoch haut plushaut máximo máxima massimo 最高 最高价 最高價 高値 고가",
    "low": "low | lowprice pxlow tief bas plusbas mínimo mínima minimo 最低 最低价 最低價 安値 저가",
    "close": "close | closeprice closingprice closing closelast settle settlement settlementprice pxlast "
    "schlusskurs schluss clôture cloture cierre chiusura 收盘 收盘价 收盤 收盤價 終値 종가 "
    "| last lastprice latest price prices nav value obsvalue rate kurs zuletzt dernier último ultimo",
    "volume": "volume | vol totalvolume pxvolume volumen volumi 成交量 出来高 거래량",
    "open_interest": "openinterest oi | openint prevdayopeninterest",
    "dividend": "dividend dividends | dividendamount divcash exdividend exdividends cashdividend "
    "dividendpaid dividendpershare dividende dividendo distribution distributions ausschüttung",
    "capital_gain": "capitalgain capitalgains",
    "split": "split splits stocksplits | stocksplit splitratio splitfactor splitcoefficient",
}
_FIELDS_BY_TITLE = {
    name: (column, 2 * rank)
    for column, ranks in _FIELD_TITLES.items()
    for rank, names in enumerate(ranks.split("|"))
    for name in names.split()
}
_ADJUSTED = re.compile(r"(?<!un)(?<!non-)(?:adj(?:usted)?|bereinigter|ajust(?:ée?|ado)|調整後)")


@lru_cache(maxsize=4096)
def classify_title(title: str) -> tuple[str, int] | None:
    """Return the field that `title` names and its rank, or None. The lower rank wins between two titles.

    A title that is recognized only after trimming ranks directly after its exact form.
    """
    title = title[:_MAX_TITLE_LENGTH].lower()
    # pandas appends a number to a duplicate title, as in Date.1.
    if exact_match := _FIELDS_BY_TITLE.get(re.sub(r"\.\d+$|[\s_.]", "", title)):
        return exact_match
    if (base_title := _ADJUSTED.sub("", title)) != title:
        column, rank = classify_title(base_title.strip() or "last") or ("", 0)
        return ("adj_close", rank) if column == "close" else None
    if "%" in title:
        return None
    # Remove punctuation as in <CLOSE> and "4. close", then a unit as in "Close (USD)" and "Volume BTC".
    for trimmed in (title, re.sub(r"\s*[(\[][^)\]]*[)\]]|(?<=^volume)[ _]\w{3,5}$", "", title.strip())):
        if trimmed_match := _FIELDS_BY_TITLE.get(re.sub(r"^\d+\. |[\W_]", "", trimmed)):
            return trimmed_match[0], trimmed_match[1] + 1
    return None


def count_known_fields(titles: list[str]) -> int:
    """Return the number of distinct fields that `titles` names."""
    return len({field[0] for title in titles if (field := classify_title(title))})


def detect_delimiter(text: str) -> str:
    """Return the delimiter that yields a date in the most lines.

    The lines are sampled from the middle and the end of `text`, to avoid the header.
    """
    middle = text.rfind("\n", 0, len(text) // 2) + 1
    lines = text[middle : middle + SAMPLE_SIZE].split("\n")[:3] + text[-SAMPLE_SIZE:].split("\n")[-3:]
    first_line = text[:SAMPLE_SIZE].lstrip().partition("\n")[0]

    def score_delimiter(delimiter: str) -> float:
        rows = (next(csv.reader([line], delimiter=delimiter)) for line in lines if delimiter in line)
        dated_count = sum(len(row) > 1 and any(map(is_date, row[:20])) for row in rows)
        # A space also separates a date from its time, so it wins only if no other delimiter yields a date.
        return min(dated_count, 0.4) if delimiter == " " else dated_count or 0.5 * (delimiter in first_line)

    return max(_DELIMITERS, key=score_delimiter)


def detect_layout(rows: Rows) -> tuple[list[int], list[int]]:
    """Return the line numbers of the header (title row first) and of the body.

    Only rows that cannot be bars are omitted. A malformed row stays in the body, so that the error names its
    line.
    """
    header_lines = _find_header(rows)
    if header_lines:
        # Concatenated files repeat their header.
        last_header_line = max(header_lines)
        titles = rows[header_lines[0]]
        body = [line for line, row in rows.items() if line > last_header_line and row != titles]
    else:
        body = list(dropwhile(lambda line: _is_text_row(rows[line]), rows))
    while body and _is_footer(rows[body[-1]], _find_date_index(rows[body[0]]) or 0):
        body.pop()
    return header_lines, [line for line in body if rows[line][0][:1] != "#" or is_data_row(rows[line])]


def _find_header(rows: Rows) -> list[int]:
    first_lines = list(islice(rows, _MAX_PREAMBLE_ROWS))
    # Tables of statistics can precede the prices, and their rows can resemble bars.
    start = next((index for index, line in enumerate(first_lines) if _is_price_header(rows[line])), None)
    # Without such a header, a line such as "Rows,250,Saved,2024-01-05" is no bar if text follows it.
    bar_lines = (
        line
        for line, next_line in pairwise([*first_lines[start:], first_lines[-1]])
        if is_data_row(rows[line]) and (start is not None or not _is_text_row(rows[next_line]))
    )
    first_bar_line = next(bar_lines, None)
    preamble_lines = list(takewhile(lambda line: line != first_bar_line, first_lines[(start or 1) - 1 :]))
    width = len(_get_nonblank_cells(rows[first_bar_line])) if first_bar_line else 0
    undated_lines = [line for line in preamble_lines if not any(map(is_date, rows[line]))]
    title_line = max(undated_lines, key=lambda line: count_known_fields(rows[line]), default=None)
    if title_line is None or count_known_fields(rows[title_line]) < 2:
        # With fewer than two recognized titles, the header is a row with text in nearly every column.
        full_lines = [
            line
            for line in reversed(undated_lines)
            if len(rows[line]) >= max(width, 2)
            and len(_get_nonblank_cells(rows[line])) >= width - 1
            and not rows[line][0][:1].isdigit()
        ]
        if not full_lines:
            return []
        title_line = max(full_lines, key=lambda line: count_known_fields(rows[line]))
    index = preamble_lines.index(title_line)
    lines_below = takewhile(lambda line: _is_text_row(rows[line]), preamble_lines[index + 1 :])
    lines_above = [line for line in preamble_lines[:index][-1:] if len(rows[line]) == len(rows[title_line])]
    return [title_line, *islice(lines_below, _MAX_HEADER_ROWS), *lines_above]


def _is_price_header(row: list[str]) -> bool:
    """Return whether `row` has titles for a date and a close, such as Exchange Date and Close."""
    if any(map(is_date, row)):
        return False
    fields = {field[0] for title in row if (field := classify_title(title))}
    has_date = "date" in fields or any(re.search(r"dat(e|um)\b", title.lower()) for title in row)
    return has_date and bool(fields & {"close", "adj_close"})


def _get_nonblank_cells(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def is_data_row(row: list[str]) -> bool:
    date_index = _find_date_index(row)
    return date_index is not None and any(map(is_number, row[:date_index] + row[date_index + 1 :]))


def _find_date_index(row: list[str]) -> int | None:
    return next((index for index, cell in enumerate(row) if is_date(cell)), None)


def _is_text_row(row: list[str]) -> bool:
    # Asian tickers can be numeric.
    return row[0].lower() == "ticker" or not any(is_date(cell) or is_number(cell) for cell in row)


def _is_footer(row: list[str], date_index: int) -> bool:
    """Return whether `row` is a note or a summary. `date_index` is the index of the date column."""
    first = _get_nonblank_cells(row)[0]
    if first[0].isdigit() or is_date(first) or any(map(is_date, row[date_index : date_index + 1])):
        return False
    return bool(_SUMMARY.match(first)) or not any(map(is_number, row))
