"""The calendar of a Yahoo symbol, from the exchange and the time zone in its metadata."""

from collections.abc import Mapping
from typing import Any

from paperdesk.market.calendar import TradingHours

# By `exchange_calendars` name: the market's time zone, then Yahoo's codes of the exchanges with its holidays.
_MARKETS = frozendict(
    {
        "ASEX": "Europe/Athens ATH",
        "BVMF": "America/Sao_Paulo SAO",
        "XAMS": "Europe/Amsterdam AMS",
        "XASX": "Australia/Sydney ASX CXA",
        "XBKK": "Asia/Bangkok SET",
        "XBOG": "America/Bogota BVC",
        "XBOM": "Asia/Kolkata BSE NSI",
        "XBRU": "Europe/Brussels BRU",
        "XBSE": "Europe/Bucharest BVB",
        "XBUD": "Europe/Budapest BUD",
        "XBUE": "America/Argentina/Buenos_Aires BUE",
        "XCSE": "Europe/Copenhagen CPH",
        "XDFM": "Asia/Dubai DFM",
        "XDUB": "Europe/Dublin ISE",
        "XETR": "Europe/Berlin GER",
        "XHEL": "Europe/Helsinki HEL",
        "XHKG": "Asia/Hong_Kong HKG",
        "XICE": "Atlantic/Reykjavik ICE",
        "XIDX": "Asia/Jakarta JKT",
        "XIST": "Europe/Istanbul IST",
        "XJSE": "Africa/Johannesburg JNB",
        "XKAR": "Asia/Karachi KAR",
        "XKLS": "Asia/Kuala_Lumpur KLS",
        "XKRX": "Asia/Seoul KSC KOE",
        "XLIS": "Europe/Lisbon LIS",
        "XLIT": "Europe/Vilnius LIT",
        "XLON": "Europe/London LSE IOB AQS",
        "XMAD": "Europe/Madrid MCE MAD",
        "XMEX": "America/Mexico_City MEX",
        "XMIL": "Europe/Rome MIL",
        "XMOS": "Europe/Moscow MCX",
        "XNYS": "America/New_York NYQ NMS NGM NCM NAS ASE PCX BTS PNK OQB OQX WCB CXI",
        "XNZE": "Pacific/Auckland NZE",
        "XOSL": "Europe/Oslo OSL",
        "XPAR": "Europe/Paris PAR",
        "XPHS": "Asia/Manila PHS PHP",
        "XPRA": "Europe/Prague PRA",
        "XRIS": "Europe/Riga RIS",
        "XSAU": "Asia/Riyadh SAU",
        "XSES": "Asia/Singapore SES",
        "XSGO": "America/Santiago SGO",
        "XSHG": "Asia/Shanghai SHH SHZ",
        "XSTO": "Europe/Stockholm STO",
        "XSWX": "Europe/Zurich EBS",
        "XTAE": "Asia/Jerusalem TLV",
        "XTAI": "Asia/Taipei TAI TWO",
        "XTAL": "Europe/Tallinn TAL",
        "XTKS": "Asia/Tokyo JPX OSA FKA SAP",
        "XTSE": "America/Toronto TOR VAN NEO CNQ",
        "XWAR": "Europe/Warsaw WSE",
        "XWBO": "Europe/Vienna VIE",
    }
)
_CALENDARS = frozendict({key: name for name, keys in _MARKETS.items() for key in keys.split()})
# The German regional exchanges have Xetra's holidays, but trade until 22:00.
_EVENING_EXCHANGES = ("BER", "DUS", "FRA", "HAM", "HAN", "MUN", "STU")
# These have no calendar, and Yahoo can list them in the time zone of a market with other holidays.
_UNLISTED_EXCHANGES = ("CSE", "DOH", "KUW", "VSE")


def get_trading_hours(metadata: Mapping[str, Any]) -> TradingHours:
    """Return the hours for a chart's `metadata`. An unknown exchange has its time zone's calendar, if any."""
    zone = metadata["exchangeTimezoneName"]
    exchange = metadata.get("exchangeName", "")
    if metadata["instrumentType"] == "CRYPTOCURRENCY":
        return TradingHours(weekends=True)
    if metadata["instrumentType"] == "CURRENCY" or exchange in _UNLISTED_EXCHANGES:
        return TradingHours(zone)
    calendar = _CALENDARS.get(exchange) or _CALENDARS.get(zone)
    return TradingHours(zone, calendar=calendar, until_midnight=exchange in _EVENING_EXCHANGES)
