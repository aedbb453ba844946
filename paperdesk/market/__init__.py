"""Domain types: days, bars, contracts, orders, costs and alerts. This package does no I/O."""
