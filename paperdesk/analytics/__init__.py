"""Return, risk and performance formulas."""
