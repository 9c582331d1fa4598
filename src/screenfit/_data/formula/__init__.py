"""Formulas. This folder loads pandas and formulaic, so it is imported only when one is used."""

from .columns import formula_design, formula_effects, formula_response
from .parse import caller_names, parse_formula, term_factors
