"""Formulas. This folder loads pandas and formulaic, so it is imported only when one is used."""

from .parse import caller_names, formula_design, formula_response, parse_formula
