"""Ingestion: fetch the feeds, validate their bars, and store the new inputs in the ledger."""
