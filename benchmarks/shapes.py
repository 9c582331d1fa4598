"""`screen` on other shapes than the headline ones, and how its time grows."""

import numpy as np
from sklearn.feature_selection import mutual_info_classif

import screenfit as sf

from .harness import Comparison, timed, timed_once
from .screening import beside_chi2, check_g, zipf_counts

MOST_GROWTH = 12  # times the time, for ten times the rows or columns


def genotypes(rows, width):
    return np.random.default_rng(0).integers(0, 3, (rows, width), dtype=np.int8)


def classes(rows, count):
    return np.random.default_rng(1).permutation(rows) % count


def shapes():
    for work, rows, width, count in [
        ("tall", 2_000_000, 20, 2),
        ("wide", 50, 2_000_000, 2),
        ("tiny", 30, 5, 2),
        ("20 classes", 2000, 50_000, 20),
        ("500 classes", 2000, 50_000, 500),
        ("5,000 classes", 20_000, 2000, 5000),
    ]:
        X, y = genotypes(rows, width), classes(rows, count)
        yield beside_chi2(f"{work}: {rows:,} x {width:,} int8", X, y, 1)


def levels():
    for rows, width, count in [(2000, 5000, 300), (200_000, 20, 50_000)]:
        X, y = np.random.default_rng(0).integers(0, count, (rows, width)), classes(rows, 2)
        ours, result = timed(lambda X=X, y=y: sf.screen(X, y, categorical=True))
        some = X[:, : width // 10]
        theirs, peer = timed_once(
            lambda X=some, y=y: mutual_info_classif(X, y, discrete_features=True)
        )
        np.testing.assert_allclose(result.score[: len(peer)], 2 * peer)
        work = f"{count:,} levels: {rows:,} x {width:,}"
        yield Comparison(work, "`mutual_info_classif`, scaled", ours, theirs * 10, 1)


def strata():
    X, y = genotypes(2000, 20_000), classes(2000, 2)
    plain, result = timed(lambda: sf.screen(X, y))
    check_g(result, X[:, :20], y)
    for count in (5, 20, 500):
        groups = np.arange(2000) % count
        ours, _ = timed(lambda groups=groups: sf.screen(X, y, strata=groups))
        yield Comparison(f"{count} strata: 2,000 x 20,000 int8", "no strata", ours, plain)


def growth():
    def floats(rows, width):
        return np.random.default_rng(0).standard_normal((rows, width), np.float32)

    def weights(rows, width):
        X = zipf_counts(rows, width, width // 2000)
        X.data *= np.random.default_rng(0).random(X.nnz)
        return X

    for name, make, rows, width in [
        ("int8", genotypes, 2000, 50_000),
        ("float32", floats, 1000, 20_000),
        ("TF-IDF", weights, 20_000, 200_000),
    ]:
        seconds = []
        for shape in [(rows, width), (10 * rows, width), (rows, 10 * width)]:
            X, y = make(*shape), classes(shape[0], 4)
            seconds.append(timed(lambda X=X, y=y: sf.screen(X, y))[0])
        for axis, longer in zip(("rows", "columns"), seconds[1:], strict=True):
            work = f"ten times the {axis} of {rows:,} x {width:,} {name}"
            yield Comparison(
                work, f"{MOST_GROWTH} times its time", longer, MOST_GROWTH * seconds[0], 1
            )


CASES = {"shapes": shapes, "levels": levels, "strata": strata, "growth": growth}
