"""Plotly traces and layouts as plain data. `static/desk.js` renders them in the page's color scheme."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

import numpy as np

from paperdesk.market.bars import Floats
from paperdesk.market.calendar import Days, format_day, format_days
from paperdesk.market.currencies import FIAT_DECIMALS
from paperdesk.monitor.tables import get_rounded_money_format

type Trace = dict[str, Any]

_COLORS = ("#3b82f6", "#f59e0b", "#10b981", "#a855f7", "#ec4899", "#06b6d4", "#84cc16", "#f97316")
GRAY = "#8b95a5"
RED = "#ef6a5b"
_MAX_LABEL_LENGTH = 12


@dataclass(frozen=True)
class Chart:
    title: str
    traces: list[Trace]
    layout: dict[str, Any]
    note: str = ""


def get_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def _escape_label(label: str) -> str:
    """Escape markup, because Plotly interprets tags and links in labels."""
    return escape(label, quote=False)


def build_line_trace(
    label: str, days: Days, values: Floats, color: str, is_lower_panel: bool = False, decimals: int = 5
) -> Trace:
    """A line in the lower panel shares the legend entry of the upper line with the same `label`."""
    return {
        "name": _escape_label(label),
        "x": format_days(days),
        "y": values.round(decimals).tolist(),
        "mode": "lines" if len(days) > 1 else "markers",
        "line": {"color": color, "width": 1.2 if is_lower_panel else 1.8},
        "legendgroup": _escape_label(label),
        "showlegend": not is_lower_panel,
        "yaxis": "y2" if is_lower_panel else "y",
    }


def build_rate_chart(title: str, traces: list[Trace], note: str) -> Chart:
    """Return a chart whose vertical axis shows fractions as percentages."""
    layout = {"height": 260, "yaxis": {"tickformat": ".0%", "hoverformat": ".1%"}}
    return Chart(title, traces, layout, note)


def build_drawdown_chart(
    title: str,
    traces: list[Trace],
    is_live_by_date: Mapping[str, bool],
    note: str,
    currency: str | None = None,
) -> Chart:
    """Return two panels on one time axis, shaded on live dates. `is_live_by_date` must have every date.

    The upper panel shows amounts of `currency`, or returns if it is None. The lower panel shows drawdowns.
    """
    upper_axis = (
        {
            "tickformat": ",.4~s" if currency in FIAT_DECIMALS else ",.6~r",
            "hoverformat": get_rounded_money_format(currency),
        }
        if currency
        else {"tickformat": "+.1~%", "hoverformat": "+.2%"}
    )
    layout = {
        "height": 400,
        "xaxis": {"anchor": "y2"},
        "yaxis": upper_axis | {"domain": [0.32, 1]},
        "yaxis2": {"domain": [0, 0.26], "tickformat": ".1~%", "hoverformat": ".1%", "nticks": 4},
        "yaxis3": {"overlaying": "y", "range": [0, 1], "visible": False},
    }
    live_trace = {
        "name": "live",
        "x": list(is_live_by_date),
        "y": [int(is_live) for is_live in is_live_by_date.values()],
        "yaxis": "y3",
        "mode": "lines",
        "line": {"shape": "vh", "width": 0},
        "fill": "tozeroy",
        "fillcolor": "rgba(16,185,129,0.16)",
        "hoverinfo": "skip",
    }
    return Chart(title, [*traces, live_trace] if any(is_live_by_date.values()) else traces, layout, note)


def build_timeline_chart(
    title: str, days: Days, flags_by_label: Mapping[str, Sequence[bool]], color: str | None, note: str
) -> Chart:
    """Return one row for each label, filled from each day on which its flag is set until the next day."""
    edges = np.append(days, days[-1] + 1).tolist()
    traces = []
    for row, (label, flags) in enumerate(flags_by_label.items()):
        x: list[str | None] = []
        start = 0
        for is_set, run in groupby(flags):
            stop = start + len(list(run))
            if is_set:
                x += [format_day(edges[start]), format_day(edges[stop]), None]
            start = stop
        traces.append(
            {
                "name": _escape_label(label),
                "x": x,
                "y": [row] * len(x),
                "mode": "lines",
                "line": {"color": color or get_color(row), "width": 16},
                "hoverinfo": "x",
            }
        )
    row_count = len(flags_by_label)
    row_axis = {
        "tickvals": list(range(row_count)),
        "ticktext": [
            _escape_label(label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…")
            for label in flags_by_label
        ],
        "range": [row_count - 0.5, -0.5],
        "zeroline": False,
    }
    layout = {
        "height": 44 + 26 * row_count,
        "showlegend": False,
        "hovermode": "closest",
        "xaxis": {"range": [format_day(edges[0]), format_day(edges[-1])]},
        "yaxis": row_axis,
    }
    return Chart(title, traces, layout, note)
