import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import screenfit as sf

X = np.arange(40.0).reshape(20, 2)
Y = np.arange(20) % 2
TEXT = pd.DataFrame({"colour": list("abcd") * 5})


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, np.ones(20), {}, r"y has only the value 1.0.*at least two classes"),
        (X, np.full(20, np.nan), {}, "y has no values"),
        (X[:0], Y[:0], {}, "X has 0 rows"),
        (X, Y[:19], {}, "X has 20 rows but y has 19"),
        (X + 1j, Y, {}, "X has dtype complex128.*real part"),
        (sparse.csr_array(X + 1j), Y, {}, "X has dtype complex128"),
        (X, Y + 1j, {}, "y has dtype complex128"),
        (X, X, {}, r"y must hold one value for each row; got shape \(20, 2\)"),
        (X[None], Y, {}, r"at most two axes; got shape \(1, 20, 2\)"),
        ("file.csv", Y, {}, "X must have one row.*got a str"),
        ([[1, 2], [3]], [0, 1], {}, "X .list. cannot be read as an array"),
        (pd.DataFrame({"a": [1, "x"], "b": 1}), [0, 1], {}, r"Column 'a' of X holds .*'x'"),
        (pd.DataFrame(X), pd.Series(Y)[::-1], {}, "indexes of X and y differ .the order"),
        (pd.DataFrame(X), pd.Series(Y, range(1, 21)), {}, "y has the labels 20"),
        (X, Y, {"method": "gini"}, "method must be one of 'lr'.*got 'gini'"),
        (X, Y, {"keep": 0.1}, "keep must be.*got 0.1"),
        (X, Y, {"keep": -1}, "keep must be"),
        (X, Y, {"bins": 1}, "bins must be a whole number of at least 2"),
        (X, Y, {"bins": 1000}, "bins must be at most 256"),
        (X, Y, {"alpha": 5}, "alpha must lie between 0 and 1"),
        (X, Y, {"categorical": ["age"]}, "categorical lists 'age'"),
        (X, Y, {"categorical": [True]}, "mask of 1 values, but X has 2"),
        (X, Y, {"names": ["a"]}, "one name for each of the 2 columns"),
        (X, Y, {"n_jobs": 0}, "n_jobs must be"),
        (X, Y, {"device": "gpu"}, "device must be 'cpu', 'cuda'"),
        (sparse.csr_array(X), Y, {"missing_value": 0}, "implicit zeros"),
        (X, Y, {"covariates": X}, "y was read as 2 classes.*strata="),
        (X, Y, {"strata": Y}, "y does not vary within any"),
        (X, Y, {"method": "kolmogorov", "keep": "fdr"}, "only by permutation"),
        (X, Y, {"keep": "fwer", "permutations": 9}, "at least 19"),
        (TEXT, Y, {"method": "kolmogorov"}, "Column 'colour' of X is text"),
        (X, TEXT, {"method": "correlation"}, "numeric or have two classes"),
    ],
)
def test_bad_input_is_named(x, y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sf.screen(x, y, **options)


def test_max_t_needs_permutations():
    with pytest.raises(ValueError, match="permutations=999"):
        sf.screen(X, Y).adjusted("maxT")


def test_users_text_stays_text():
    frame = pd.DataFrame(X, columns=["<script>", "$x^$\x1b[2J"])
    y = np.array(["<b>", "&"])[Y]
    for result in (sf.screen(frame, y), sf.count_tables(frame, y)):
        html = result._repr_html_()
        assert "&lt;script&gt;" in html and "mathjax_ignore" in html
        assert "<script>" not in html and "<b>" not in html
        assert "<script>" in repr(result) and "\x1b" not in repr(result)
