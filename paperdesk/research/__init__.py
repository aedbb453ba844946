"""Commands that run many replays: audits, sweeps and reproductions of papers."""
