"""Presentation of the ledger: status, explanations, notifications and the dashboard."""
