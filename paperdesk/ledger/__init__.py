"""The SQLite ledger of a desk. No other package contains SQL for it."""
