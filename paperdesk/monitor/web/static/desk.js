"use strict";

const DAY_MS = 86400000;
const PERIOD_DAYS = { "1M": 31, "6M": 183, "1Y": 366, All: Infinity };
const POLL_INTERVAL_MS = 15000;

function drawChart(chart, { traces, layout }, days) {
  const style = getComputedStyle(document.documentElement);
  const [textColor, mutedColor, borderColor, backgroundColor] = ["--text-color", "--muted-color", "--border-color", "--card-background"]
    .map((name) => style.getPropertyValue(name));
  const lastTime = Date.parse(traces[0].x.at(-1));
  const visibleTraces = traces.map((trace) => {
    const firstIndex = days === Infinity ? 0 : trace.x.findIndex((date) => lastTime - Date.parse(date) <= days * DAY_MS);
    return firstIndex < 0 ? { ...trace, x: [], y: [] } : { ...trace, x: trace.x.slice(firstIndex), y: trace.y.slice(firstIndex) };
  });
  // Fixed ranges keep the chart from capturing touch scrolling.
  const axis = { fixedrange: true, automargin: true, ticklabelstandoff: 4, gridcolor: borderColor, zerolinecolor: borderColor };
  Plotly.react(chart, visibleTraces, {
    margin: { l: chart.clientWidth > 600 ? 64 : 44, r: 6, t: 8, b: 24 },
    font: { family: getComputedStyle(chart).fontFamily, size: 12, color: mutedColor },
    paper_bgcolor: backgroundColor,
    plot_bgcolor: backgroundColor,
    hovermode: "x unified",
    hoverlabel: { bgcolor: backgroundColor, bordercolor: borderColor, font: { color: textColor }, namelength: 24 },
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", tracegroupgap: 0 },
    dragmode: false,
    ...structuredClone(layout),
    xaxis: { ...axis, type: "date", showgrid: false, hoverformat: "%Y-%m-%d", ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
    yaxis2: { ...axis, ...layout.yaxis2 },
  }, { displayModeBar: false, responsive: true });
}

for (const chart of document.querySelectorAll(".chart")) {
  const figure = JSON.parse(chart.nextElementSibling.textContent);
  let days = Infinity;
  if (figure.layout.yaxis2) {
    const periods = Object.assign(document.createElement("div"), { className: "periods" });
    for (const [label, length] of Object.entries(PERIOD_DAYS)) {
      const button = Object.assign(document.createElement("button"), { textContent: label });
      button.setAttribute("aria-pressed", length === days);
      button.onclick = () => {
        for (const other of periods.children) other.setAttribute("aria-pressed", other === button);
        drawChart(chart, figure, (days = length));
      };
      periods.append(button);
    }
    chart.before(periods);
  }
  drawChart(chart, figure, days);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawChart(chart, figure, days));
}

// Poll the server, so that a page left open does not show a stale health status.
const badge = document.getElementById("health-badge");
if (badge.dataset.health) {
  const renderedHealth = JSON.parse(badge.dataset.health);
  let isDisconnected = false;
  const pollHealth = async () => {
    if (document.hidden) return;
    try {
      const health = await (await fetch("healthz", { signal: AbortSignal.timeout(POLL_INTERVAL_MS) })).json();
      if (isDisconnected || Object.keys(renderedHealth).some((key) => renderedHealth[key] !== health[key])) location.reload();
    } catch {
      isDisconnected = true;
      Object.assign(badge, { className: "badge bad", textContent: "The server is unreachable" });
    }
  };
  setInterval(pollHealth, POLL_INTERVAL_MS);
  document.addEventListener("visibilitychange", pollHealth);
}
