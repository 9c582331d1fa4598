"""Correct digits on NIST's certified problems, beside statsmodels'.

SCREENFIT_DATA=... python -m benchmarks.accuracy
"""

import os
import warnings
from pathlib import Path

import numpy as np
import statsmodels.api as sm

import screenfit as sf
from tests.regression import LEAST_DIGITS, digits, nist


def main():
    folder = Path(os.environ["SCREENFIT_DATA"])
    print("| Problem | Coefficients | Standard errors | Sigma |\n|---|---|---|---|")
    for name in LEAST_DIGITS:
        X, y, intercept, certified = nist(folder, name)
        with warnings.catch_warnings(action="ignore"):
            fit = sf.ols(X, y, intercept=intercept)
            peer = sm.OLS(y, sm.add_constant(X) if intercept else X).fit()
        ours, theirs = (
            (fit.coef, fit.stderr, fit.sigma),
            (peer.params, peer.bse, np.sqrt(peer.scale)),
        )
        cells = (
            f"{digits(one, right):.1f} ({digits(other, right):.1f})"
            for one, other, right in zip(ours, theirs, certified, strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
