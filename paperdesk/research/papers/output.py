"""The tables and charts of a reproduction, and their output as CSV, HTML and text."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
lazy import jinja2
lazy import plotly.graph_objects as go
lazy from plotly.offline import get_plotlyjs

_LEGEND = (
    "paper: the published value. protocol: computed by the paper's protocol. causal: computed without "
    "look-ahead. low and high: a 95% interval for the causal accuracy. base_rate: how often the price rose."
)
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}</title>
<style>
body { font: 15px system-ui; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1rem; margin-top: 2rem } section { overflow: auto; max-height: 40rem }
table { border-collapse: collapse } td { text-align: right } th { text-align: left; vertical-align: top }
th, td { padding: .15rem .6rem; border-bottom: 1px solid #ddd }
</style>
<script>{{ plotly | safe }}</script>
<h1>{{ title }}</h1><p>{{ legend }}</p>
{% for heading, body in sections %}<h2>{{ heading }}</h2><section>{{ body | safe }}</section>{% endfor %}
</html>
"""
_format_number = "{:.4g}".format


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    frame: pd.DataFrame
    is_printed: bool = True
    """If false, the table is only written to files."""


@dataclass(frozen=True)
class Chart:
    """A line chart with one line per column of `frame`, and its index on the x axis."""

    title: str
    frame: pd.DataFrame
    is_log_scale: bool = False


type Findings = list[Table | Chart]
type Cells = dict[Any, float]
"""One column of a table. Each key is a tuple with one label per index level."""


def build_comparison_table(levels: list[str], **columns: Mapping[Any, float]) -> pd.DataFrame:
    """Return a frame with one row per key of `columns`, in the key order of the longest column."""
    keys = list({key: None for cells in sorted(columns.values(), key=len, reverse=True) for key in cells})
    values = {name: [cells.get(key) for key in keys] for name, cells in columns.items()}
    return pd.DataFrame(values, pd.MultiIndex.from_tuples(keys, names=levels), dtype=float)


def write_findings(paper: str, findings: Findings, output_directory: Path) -> str:
    """Write a CSV file per table and `index.html` with every finding. Return the printed tables as text."""
    output_directory.mkdir(parents=True, exist_ok=True)
    tables = [finding for finding in findings if isinstance(finding, Table)]
    for table in tables:
        table.frame.to_csv(output_directory / f"{table.name}.csv", float_format="%.6g")
    page = jinja2.Template(_PAGE_TEMPLATE, autoescape=True).render(
        title=f"Reproducing {paper}",
        legend=_LEGEND,
        plotly=get_plotlyjs(),
        sections=[(finding.title, _render_html(finding)) for finding in findings],
    )
    (output_directory / "index.html").write_text(page, encoding="utf-8")
    return "\n\n".join(
        f"{table.title}\n{table.frame.to_string(float_format=_format_number, na_rep='')}"
        for table in tables
        if table.is_printed
    )


def _render_html(finding: Table | Chart) -> str:
    if isinstance(finding, Table):
        return finding.frame.to_html(float_format=_format_number, na_rep="", border=0)
    frame = finding.frame
    figure = go.Figure(
        [go.Scatter(x=frame.index, y=frame[name], name=name, connectgaps=True) for name in frame]
    )
    figure.update_layout(
        template="plotly_white",
        height=380,
        margin={"t": 10},
        xaxis_title=frame.index.name,
        yaxis={"type": "log" if finding.is_log_scale else "linear", "exponentformat": "power"},
    )
    return str(figure.to_html(full_html=False, include_plotlyjs=False, config={"displayModeBar": False}))
