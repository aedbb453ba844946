"""Strategies, position sizing and reinforcement-learning agents."""
