"""Comparisons of a finished soak run with the generator's prices and faults. Each returns the violations."""

import datetime as dt

from paperdesk.ledger.database import Ledger
from paperdesk.market.alerts import CLEARED_SUFFIX, ROUTINE_KINDS
from tests.loopback import DAY
from tests.monitor.soak_market import FILE_FUND, YAHOO_FUNDS

# Every kind that is not listed here counts as operational.
TRADING_KINDS = (*ROUTINE_KINDS, "drawdown")
# A book reports with these that it closed a contract that expired during an outage.
FORCED_EXIT_KINDS = ("estimated", "no-next-contract")


def read_bars(soak):
    """Return the stored bars, except the estimates of contracts that expired before the start."""
    query = (
        "SELECT instrument, contract, date, open, high, low, close, volume FROM bars "
        "WHERE NOT estimated OR date > ?"
    )
    with Ledger.open_readonly(soak.state) as ledger:
        return ledger.fetch_all(query, soak.start.isoformat())


def list_wrong_bars(soak):
    true_values = {
        name: dict(zip(bars.index, bars.values.tolist(), strict=True))
        for name, bars in soak.market.true_bars.items()
    }
    return [
        (instrument, contract, date, values)
        for instrument, contract, date, *values in read_bars(soak)
        if values != true_values[contract or instrument].get(date)
    ]


def list_lost_bars(soak):
    """Return the sessions without a stored bar, except those in their source's outage past `grace_days`."""
    stored_keys = {(instrument, date) for instrument, _, date, *_ in read_bars(soak)}
    last_date = _format_date(soak.market.now - 2 * DAY)
    providers = dict.fromkeys((*YAHOO_FUNDS, "WTI"), "yahoo") | {"BTC": "coinbase", FILE_FUND: "file"}
    return [
        (instrument, date)
        for instrument, provider in providers.items()
        for date in soak.market.true_bars["CL=F" if instrument == "WTI" else instrument].index
        if soak.start.isoformat() <= date <= last_date
        and (instrument, date) not in stored_keys
        and not any(
            _format_date(fault.start - DAY) <= date < _format_date(fault.end)
            for fault in soak.faults
            if fault.kind == f"{provider}-long-outage"
        )
    ]


def list_miscounted_faults(soak):
    """Return the faults for which the webhook did not get the expected alerts, each with one clearing."""
    violations = []
    for fault in soak.faults:
        kinds = [
            kind
            for timestamp, kind in soak.delivered_kinds
            if _is_operational(kind) and kind not in FORCED_EXIT_KINDS and _is_during_fault(timestamp, fault)
        ]
        if [kind.endswith(CLEARED_SUFFIX) for kind in kinds] != [False, True] * fault.expected_alert_count:
            violations.append((fault.kind, _format_date(fault.start), kinds))
    return violations


def list_false_alerts(soak):
    """Return the operational alerts that the ledger stored outside the faults that must cause one."""
    return [
        alert
        for timestamp, alert in soak.stored_alerts
        if _is_operational(alert.kind)
        and not any(_is_during_fault(timestamp, fault) for fault in soak.faults if fault.expected_alert_count)
    ]


def _is_operational(kind):
    return kind.removesuffix(CLEARED_SUFFIX) not in TRADING_KINDS


def _is_during_fault(timestamp, fault):
    """The next cycle, which detects the end of `fault`, can be a day later."""
    return fault.start <= timestamp <= fault.end + DAY


def _format_date(timestamp):
    return dt.datetime.fromtimestamp(timestamp, dt.UTC).date().isoformat()
