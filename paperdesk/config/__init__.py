"""Strict settings and the presets."""
