"""Currency codes: their precision, their subunits, and the names of pairs."""

import numpy as np

from paperdesk.market.bars import Floats

_CODES_BY_DECIMALS = {
    0: "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF",
    2: """AED AFN ALL AMD AOA ARS AUD AWG AZN BAM BBD BDT BGN BMD BND BOB BRL BSD BTN BWP BYN BZD CAD CDF CHF
        CNH CNY COP CRC CUP CVE CZK DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GTQ GYD HKD HNL
        HTG HUF IDR ILS INR IRR JMD KES KGS KHR KYD KZT LAK LBP LKR LRD LSL MAD MDL MGA MKD MMK MNT MOP MRU
        MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD PAB PEN PGK PHP PKR PLN QAR RON RSD RUB SAR SBD SCR
        SDG SEK SGD SLE SOS SRD SYP SZL THB TJS TMT TOP TRY TTD TWD TZS UAH USD UYU UZS VES WST XCD YER ZAR
        ZMW BUSD DAI EURC FDUSD PYUSD TUSD USDC USDT""",
    3: "BHD IQD JOD KWD LYD OMR TND",
}
FIAT_DECIMALS = {code: decimals for decimals, codes in _CODES_BY_DECIMALS.items() for code in codes.split()}
"""The minor units of ISO 4217. A stablecoin counts as the currency that it tracks."""
COIN_DECIMALS = 8
SUBUNIT_CURRENCIES = {"GBX": "GBP", "ILA": "ILS", "USX": "USD", "ZAC": "ZAR"}
"""The codes of prices that are quoted in hundredths of a currency, such as pence."""
_FOUR_LETTER_QUOTES = ("USDT", "USDC", "EURC")


def to_main_unit(currency: str | None) -> tuple[str | None, float]:
    """Return the main currency of a code, and the value of one unit in it: ("GBP", 0.01) for GBp or GBX."""
    code = "GBX" if currency == "GBp" else (currency or "").upper()
    return (SUBUNIT_CURRENCIES[code], 0.01) if code in SUBUNIT_CURRENCIES else (code or None, 1.0)


def split_pair(pair: str) -> tuple[str, str]:
    """Return the base and the quote currency of a name such as EURUSD, BTCUSDT or BTC/FDUSD."""
    base, slash, quote = pair.partition("/")
    if slash:
        return base, quote
    quote_length = 4 if pair[3:].endswith(_FOUR_LETTER_QUOTES) else 3
    return pair[:-quote_length], pair[-quote_length:]


def get_decimals(currency: str) -> int:
    """Return the decimals of an amount in `currency`. Every code that is not fiat is a coin."""
    return FIAT_DECIMALS.get(currency, COIN_DECIMALS)


def to_minor_units(amount: Floats | float, scale: float) -> Floats:
    """Round to whole minor units, of which one unit has `scale`, with halves away from zero.

    The result is a float, whose integer sums are exact.
    """
    # The extra 0.000001 rounds up an exact half whose binary representation is slightly too small.
    rounded: Floats = np.trunc(amount * scale + np.copysign(0.500001, amount))
    return rounded
