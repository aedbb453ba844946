"""Cell types and number parsing: decimal commas, thousands separators, currency symbols and K/M/B."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from paperdesk.market.bars import Floats
from paperdesk.market.currencies import FIAT_DECIMALS

_BLANKS = {"", ".", "-", "--", "\u2013", "\u2014", "null", "none", "nan", "na", "n/a", "n.a.", "#n/a", "nd"}
_CURRENCY_CODES = (
    "USD[TC]?|EUR|GB[PXp]|JPY|CHF|CAD|AUD|NZD|HKD|SGD|CNY|TWD|KRW|INR|IDR|THB|MYR|PHP|VND|SEK|NOK|DKK|ISK|PLN|"
    "CZK|HUF|RON|RUB|TRY|IL[SA]|AED|SAR|ZA[Rc]|BRL|MXN|ARS|CLP|USX"
)
_CURRENCY_SIGNS = frozendict({"€": "EUR", "£": "GBP", "₹": "INR", "₩": "KRW", "US$": "USD", "pence": "GBX"})
_CURRENCY = rf"(?:[A-Z]{{0,2}}[$€£¥₹₩]|{_CURRENCY_CODES})"
_NUMBER_PATTERN = re.compile(
    rf"(?P<bracket>\()?(?P<sign>[-+\u2212])?\s*+{_CURRENCY}?\s*+(?P<late_sign>[-\u2212])?"
    r"(?P<digits>[.,]?\d(?:[\d.,'\u2019\s]*\d)?)(?P<exponent>[eE][-+]?\d{1,3})?"
    rf"\s*+(?P<unit>[kKmMB%])?\s*+{_CURRENCY}?(?(bracket)\))"
)
# Two-digit groups occur in Indian notation (lakh and crore).
_DIGIT_PATTERNS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{group}'\u2019\s]\d{{2,3}})*[{group}'\u2019\s]\d{{3}})(?:[{mark}](\d+))?"
    )
    for mark, group in (".,", ",.")
}
_AMBIGUOUS_REASON = 'is ambiguous; set read.decimal to the decimal mark, "." or ","'
_SUFFIX_EXPONENTS = {"k": 3, "K": 3, "m": 6, "M": 6, "B": 9}
_COUNT_COLUMNS = ("volume", "open_interest")


Cells = Sequence[str] | Floats
"""A column as text, or as numbers if the file format is typed."""


class NumericCell(str):
    """The text of a workbook's numeric cell. Its decimal mark is always a point."""


class CellError(Exception):
    """An invalid cell at index `row` of `column`. In messages, `reason` follows the cell's text."""

    def __init__(self, column: str, row: int, reason: str) -> None:
        self.column = column
        self.row = row
        self.reason = reason


def is_number(text: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(text.strip()))


def find_currency(text: str, symbol: str) -> str | None:
    """Return the last currency in `text` other than `symbol`. $ and ¥ name none, since several use them."""
    words = [_CURRENCY_SIGNS.get(word, word) for word in re.findall(r"[A-Za-z]+\$?|[€£₹₩]", text)]
    codes = [word if re.fullmatch(_CURRENCY_CODES, word) else word.upper() for word in reversed(words)]
    # Rarer codes count only in parentheses, because many are also words or tickers, such as ALL and AMD.
    pattern = "|".join([_CURRENCY_CODES, *(FIAT_DECIMALS.keys() & re.findall(r"\((\w+)\)", text))])
    return next((code for code in codes if re.fullmatch(pattern, code) and code != symbol), None)


def parse_numbers(
    columns: dict[str, Cells], decimal: str | None, *, prefer_decimal_point: bool, allow_percent: bool
) -> dict[str, Floats]:
    """Parse `columns`, with NaN for a blank cell. Raise `CellError` for an invalid or ambiguous cell.

    All columns share one decimal mark, so if `decimal` is None any cell can determine it.
    `prefer_decimal_point` reads 1.234 as a decimal unless another cell contradicts that. `allow_percent`
    permits a % suffix.
    """
    text_columns = {name: cells for name, cells in columns.items() if not isinstance(cells, np.ndarray)}
    plain_columns = {name: _parse_plain_numbers(cells) for name, cells in text_columns.items()}
    is_plain = prefer_decimal_point and all(values is not None for values in plain_columns.values())
    decimal_mark = decimal or ("." if is_plain else _detect_decimal_mark(text_columns, prefer_decimal_point))

    parsed_columns = {}
    for name, cells in columns.items():
        values = plain_columns[name] if name in plain_columns and decimal_mark == "." else None
        if isinstance(cells, np.ndarray):
            values = cells
        elif values is None:
            allowed_suffixes = "kKmMB" if name in _COUNT_COLUMNS else "%" * allow_percent
            values = np.array([_parse_number(text, decimal_mark, allowed_suffixes) for text in cells])
        if np.isinf(values).any():
            reason = "is not a number" if decimal_mark == "." else "is not a number with a decimal comma"
            raise CellError(name, int(np.isinf(values).argmax()), reason)
        parsed_columns[name] = values
    return parsed_columns


def _parse_plain_numbers(cells: Sequence[str]) -> Floats | None:
    """Parse a column of plain numbers and blanks. Return None if it contains anything else."""
    with suppress(ValueError):
        return np.fromiter(map(float, cells), np.float64, len(cells))
    with suppress(ValueError):
        return np.array([math.nan if text.strip().lower() in _BLANKS else float(text) for text in cells])
    return None


def _detect_decimal_mark(columns: dict[str, Sequence[str]], prefer_decimal_point: bool) -> str:
    """Return the decimal mark of the first unambiguous number."""
    ambiguity_error = None
    for name, cells in columns.items():
        for row, text in enumerate(cells):
            if isinstance(text, NumericCell) or not (match := _NUMBER_PATTERN.fullmatch(text.strip())):
                continue
            marks = [mark for mark, pattern in _DIGIT_PATTERNS.items() if pattern.fullmatch(match["digits"])]
            if marks == [","] and prefer_decimal_point:
                _reject_stray_comma(columns)
            if len(marks) == 1:
                return marks[0]
            if _is_ambiguous(match["digits"]) and ("," in text or not prefer_decimal_point):
                ambiguity_error = ambiguity_error or CellError(name, row, _AMBIGUOUS_REASON)
    if ambiguity_error:
        raise ambiguity_error
    return "."


def _is_ambiguous(text: str) -> bool:
    return not isinstance(text, NumericCell) and bool(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text.strip()))


def _reject_stray_comma(columns: dict[str, Sequence[str]]) -> None:
    """Raise `CellError` if commas are rarer than values such as 101.234.

    Otherwise one mistyped 101,5 would multiply that column by 1,000.
    """
    for name, cells in columns.items():
        point_rows = [row for row, text in enumerate(cells) if "." in text and _is_ambiguous(text)]
        if name not in _COUNT_COLUMNS and len(point_rows) > sum("," in text for text in cells):
            raise CellError(name, point_rows[0], _AMBIGUOUS_REASON)


def _parse_number(text: str, decimal_mark: str, allowed_suffixes: str) -> float:
    """Parse one cell. Return NaN if it is blank, and infinity if it is invalid."""
    if isinstance(text, NumericCell):
        return float(text)
    # The accounting format of spreadsheets writes zero as "$ -".
    if text.strip().strip("$€£ ").lower() in _BLANKS:
        return math.nan
    match = _NUMBER_PATTERN.fullmatch(text.strip())
    digits = match and _DIGIT_PATTERNS[decimal_mark].fullmatch(match["digits"])
    if not match or not digits or (match["unit"] or "") not in allowed_suffixes:
        return math.inf
    integer_part = re.sub(r"[^0-9]", "", digits[1])
    exponent = int((match["exponent"] or "e0")[1:]) + _SUFFIX_EXPONENTS.get(match["unit"], 0)
    value = float(f"{integer_part}.{digits[2] or 0}e{exponent}")
    return -value if match["bracket"] or match["late_sign"] or match["sign"] in ("-", "\u2212") else value
