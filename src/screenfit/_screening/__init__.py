"""Scores, tests and ranks features one at a time."""
