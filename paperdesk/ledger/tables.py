"""The registry of input and result tables, which drives hashing, `copy_inputs` and `verify`.

To add a table, create it in `schema.sql` and append an entry to `TABLES`. Migration creates missing tables,
and a day without rows in a table adds nothing to that day's hash, so no existing hash changes. Two rules
keep it so:

- Never change the `columns`, `order_by`, `packed_fields` or relative order of released entries. A column
  added to `schema.sql` alone is copied, but neither hashed nor compared.
- Never store a row in a hashed table under a day that is already processed. If rows can describe earlier
  days, make the first column the day on which they were first used, as `fits.needed` is.

`configs` and `bars` have their own encodings in `hashing.py`. Other unlisted tables hold state or operational
data.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

SIGNAL_DAY_SQL = (
    "max(signals.date, coalesce((SELECT w.date FROM warm_ups AS w"
    " WHERE w.instrument = signals.instrument AND w.name = signals.name), ''))"
)
"""SQL for the date on which a row of `signals` was computed."""


@dataclass(frozen=True)
class Table:
    name: str
    role: Literal["input", "result"]
    """`verify` and `replay --from` copy inputs. `verify` recomputes results and compares them."""
    columns: tuple[str, ...]
    """The columns that are hashed and compared. The first is the date to which a row belongs."""
    order_by: tuple[str, ...]
    """Columns that order the rows uniquely. For a result, they are a prefix of `columns`."""
    is_hashed: bool = True
    is_per_instrument: bool = False
    """If true, rows from before an instrument was added are hashed on the day that it was added."""
    packed_fields: Mapping[str, type] = frozendict()
    """For a view of `packed_<name>`, the name and type of each element of a JSON row."""
    hash_query: str = ""
    """Replaces the generated query. `{}` stands for a comparison with dates, such as `< ?`."""
    day_sql: str = ""
    """An expression for the date on which a result row was computed, if that is not its first column."""
    report_rank: int = 1
    """Among differences of one day, `verify` reports the lowest rank, so a cause precedes its effects."""

    @property
    def date_column(self) -> str:
        return self.columns[0]

    def build_query(self, condition: str) -> str:
        """Return a query for `columns` of the rows that meet `condition`."""
        columns, order = ", ".join(self.columns), ", ".join(self.order_by)
        return f"SELECT {columns} FROM {self.name} WHERE {condition} ORDER BY {order}"


def _define_packed_table(
    name: str, key: tuple[str, ...], fields: Mapping[str, type], report_rank: int = 1
) -> Table:
    """`key` identifies a row within a book's day. `number` is the row's index in the JSON array."""
    order_by = ("date", "book", *key)
    return Table(
        name,
        "result",
        columns=(*order_by, *(field for field in fields if field not in key)),
        order_by=order_by,
        packed_fields=fields,
        hash_query=f"SELECT date, book, CAST(body AS BLOB) FROM packed_{name} WHERE date {{}} ORDER BY 1, 2",
        report_rank=report_rank,
    )


TABLES: tuple[Table, ...] = (
    Table(
        "actions",
        "input",
        columns=("date", "instrument", "ex_date", "kind", "value"),
        order_by=("instrument", "ex_date", "kind"),
        is_per_instrument=True,
    ),
    Table(
        "absences",
        "input",
        columns=("date", "instrument"),
        order_by=("instrument", "date"),
        is_per_instrument=True,
    ),
    Table("rates", "input", columns=("date", "rate"), order_by=("date",)),
    Table(
        "revisions",
        "input",
        columns=("date", "instrument", "contract", "sealed", "revised", "seen_at"),
        order_by=("instrument", "date", "contract"),
        is_hashed=False,
    ),
    Table(
        "suspects",
        "input",
        columns=("date", "instrument", "contract", "open", "close", "reason"),
        order_by=("instrument", "date", "contract"),
        is_hashed=False,
    ),
    Table(
        "commands",
        "input",
        columns=("date", "command", "book", "instrument", "contract", "bar", "open", "close"),
        order_by=("number",),
        # No command has both a close and an amount, so sharing a field preserves the hashes of format 2.
        hash_query="SELECT date, command, book, instrument, contract, bar, open, coalesce(close, amount)"
        " FROM commands WHERE date {} ORDER BY number",
    ),
    Table(
        "fits",
        "input",
        columns=("needed", "model", "subject", "date", "weights", "failure"),
        order_by=("needed", "model", "subject", "date"),
    ),
    Table(
        "failures",
        "input",
        columns=("date", "subject", "model", "reason"),
        order_by=("date", "subject", "model"),
    ),
    Table(
        "signals",
        "result",
        columns=("date", "instrument", "name", "value"),
        order_by=("date", "instrument", "name"),
        # Values that a warm-up computed are hashed with `warm_ups` instead.
        hash_query="SELECT date, instrument, name, value FROM signals WHERE date {}"
        f" AND (date >= (SELECT coalesce(max(date), '') FROM warm_ups) OR date = {SIGNAL_DAY_SQL})"
        " ORDER BY 1, 2, 3",
        day_sql=SIGNAL_DAY_SQL,
        report_rank=0,
    ),
    Table(
        "warm_ups",
        "result",
        columns=("date", "instrument", "name"),
        order_by=("date", "instrument", "name"),
        hash_query="SELECT warm_ups.date, warm_ups.instrument, warm_ups.name, signals.date, signals.value"
        " FROM warm_ups LEFT JOIN signals ON signals.date < warm_ups.date"
        " AND (signals.instrument, signals.name) = (warm_ups.instrument, warm_ups.name)"
        " WHERE warm_ups.date {} ORDER BY 1, 2, 3, 4",
        report_rank=0,
    ),
    Table("notes", "result", columns=("date", "book", "body"), order_by=("date", "book"), report_rank=0),
    _define_packed_table("targets", ("instrument",), frozendict(instrument=str, weight=float), report_rank=0),
    _define_packed_table(
        "cuts", ("number",), frozendict({"instrument": str, "reason": str, "wanted": float, "allowed": float})
    ),
    _define_packed_table(
        "orders",
        ("instrument", "contract"),
        frozendict(instrument=str, contract=str, quantity=float, reason=str),
    ),
    _define_packed_table(
        "fills",
        ("number",),
        frozendict(
            instrument=str, contract=str, quantity=float, price=float, fee=float, reason=str, decided=str
        ),
        report_rank=0,
    ),
    _define_packed_table(
        "positions",
        ("instrument", "contract"),
        frozendict(instrument=str, contract=str, quantity=float, price=float),
    ),
    Table(
        "equity",
        "result",
        columns=(
            *("date", "book", "equity", "cash"),
            *("price_moves", "dividends", "interest", "borrow", "fees", "slippage"),
        ),
        order_by=("date", "book"),
    ),
    Table(
        "bar_sources",
        "input",
        columns=("date", "instrument", "root", "source"),
        order_by=("instrument", "root", "date"),
        is_hashed=False,
    ),
    Table(
        "exchange_limits",
        "input",
        columns=("date", "instrument", "min_quantity", "min_value", "quantity_step"),
        order_by=("instrument", "date"),
        is_per_instrument=True,
    ),
    # Not hashed, because the migration from format 2 adds rows to days that already have a hash.
    Table(
        "dividends",
        "result",
        columns=("date", "book", "instrument", "amount"),
        order_by=("date", "book", "instrument"),
        is_hashed=False,
    ),
    Table(
        "next_sessions",
        "input",
        columns=("date", "instrument", "next_session"),
        order_by=("instrument", "date"),
        is_per_instrument=True,
    ),
    Table(
        "lagged_bars",
        "input",
        columns=("date", "instrument", "price_date"),
        order_by=("instrument", "date"),
        is_per_instrument=True,
    ),
    Table(
        "flows", "result", columns=("date", "book", "currency_moves", "cash_flow"), order_by=("date", "book")
    ),
    Table(
        "conversions",
        "result",
        columns=("date", "book", "instrument", "rate"),
        order_by=("date", "book", "instrument"),
    ),
    # Not hashed, because each cycle replaces the rows. No result depends on them.
    Table(
        "upcoming_sessions",
        "input",
        columns=("date", "instrument", "session"),
        order_by=("instrument",),
        is_hashed=False,
    ),
    # Not hashed, so that a desk from format 2 continues with the same hashes.
    Table(
        "currencies",
        "input",
        columns=("date", "instrument", "currency"),
        order_by=("instrument",),
        is_hashed=False,
    ),
)
"""In hashing order."""
