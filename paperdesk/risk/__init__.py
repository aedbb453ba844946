"""The risk manager: position limits, volatility regimes, the drawdown stop, the no-trade band and halts."""
