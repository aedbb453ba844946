"""Signals: technical indicators, volatility, the VMD-BiLSTM, the forest and their refit schedule."""
