"""Least squares and its tests."""
