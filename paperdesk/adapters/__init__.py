"""Market data sources behind the `Source` protocol: Yahoo Finance, ccxt exchanges and files."""
