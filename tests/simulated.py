"""Summaries of simulated tests."""

import numpy as np

import screenfit as sf


def share_with_a_hit(pvalue):
    """The share of responses, the columns, that have a Bonferroni hit at 5%."""
    return np.mean(np.nanmin(pvalue, axis=0) * np.sum(~np.isnan(pvalue), axis=0) <= 0.05)


def assert_only_the_classical_test_is_fooled(X, Y, Z, classical_over, screened):
    """No feature explains Y beyond Z. Only the first `screened` responses are also screened."""
    assert share_with_a_hit(sf.scan(X, Y, covariates=Z).pvalue) <= 0.14
    assert share_with_a_hit(sf.scan(X, Y, covariates=Z, cov="classical").pvalue) > classical_over
    screens = [sf.screen(X, y, covariates=Z).pvalue for y in Y.T[:screened]]
    assert share_with_a_hit(np.transpose(screens)) <= 0.14
