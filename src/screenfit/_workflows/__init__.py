"""Recipes built on screening and regression."""
