"""Summaries of simulated tests."""

import numpy as np


def share_with_a_hit(pvalue):
    """The share of responses, the columns, that have a Bonferroni hit at 5%."""
    return np.mean(np.nanmin(pvalue, axis=0) * np.sum(~np.isnan(pvalue), axis=0) <= 0.05)
