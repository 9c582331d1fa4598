"""Turns what users bring into arrays, labels and clear errors."""
