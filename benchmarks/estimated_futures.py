"""Compare futures estimated from Yahoo's front month with the real chain.

python -m benchmarks.estimated_futures DATA_DIRECTORY

The directory has `futures/ROOT.csv`, and Yahoo's histories as `daily/SYMBOL.csv`.
"""

import sys
from pathlib import Path

from tests.market.estimate_helpers import PERIODS, YAHOO_SYMBOLS, measure_estimate_drift

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for root in YAHOO_SYMBOLS:
        correlation, excess_returns = measure_estimate_drift(Path(sys.argv[1]), root)
        drifts = (
            f"{excess_return:+.1%} a year in {first_year}-{last_year}"
            for excess_return, (first_year, last_year) in zip(excess_returns, PERIODS, strict=True)
        )
        print(f"{root}: daily correlation {correlation:.3f}, excess log return {', '.join(drifts)}")
