"""The simulation of the LR-SIS paper (Lai, Sun, Gao and Zhao), and its measures of a screen."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._backend import to_host
from .._data import Legend, check_count, some

# Substitutes for the paper's Table 1: P(feature = 1) in each class, for the ten active features.
PROBABILITIES = (
    (0.2, 0.8, 0.7, 0.2, 0.2, 0.9, 0.1, 0.1, 0.7, 0.7),
    (0.9, 0.3, 0.3, 0.7, 0.8, 0.4, 0.7, 0.6, 0.4, 0.1),
)


class Simulation(NamedTuple):
    X: np.ndarray  # (n, p), int8, of 0 and 1
    y: np.ndarray  # (n,): classes, numbered from 0
    active: np.ndarray  # the positions of the features that depend on y


def simulate(
    n: int = 160,
    p: int = 2000,
    *,
    probabilities: Any = PROBABILITIES,
    background: Any = 0.5,
    class_shares: Any = None,
    seed: int = 0,
) -> Simulation:
    """Draw classes, then binary features that are independent within each class.

    Parameters
    ----------
    n, p
        The numbers of rows and of features.
    probabilities : (classes, active)
        P(feature = 1) in each class, for the active features, which come first in X.
    background : number, or one for each other feature
        P(feature = 1) for the other features, whatever the class.
    class_shares : (classes,), optional
        How common each class is, on any scale. By default they are equally likely.
    seed : int
        The same seed gives the same data.

    Returns
    -------
    X, y, active
        A named tuple of NumPy arrays.

    Examples
    --------
    >>> import screenfit as sf
    >>> X, y, active = sf.simulate(n=100, p=500)
    >>> X.shape, y.shape
    ((100, 500), (100,))
    """
    rates = _probabilities("probabilities", probabilities)
    if rates.ndim != 2 or len(rates) < 2:
        raise ValueError(
            "probabilities needs a row for each of two or more classes and a column for each "
            f"active feature; got shape {rates.shape}."
        )
    classes, active = rates.shape
    n, p = check_count("n", n, 1), check_count("p", p, max(active, 1))
    others = _probabilities("background", background)
    if others.shape not in ((), (p - active,)):
        raise ValueError(
            f"background must be one number, or one for each of the {p - active:,} features that "
            f"are not active; got shape {others.shape}."
        )
    shares = np.ones(classes) if class_shares is None else np.asarray(class_shares, float)
    if shares.shape != (classes,) or not np.all((shares > 0) & (shares < np.inf)):
        raise ValueError(
            f"class_shares must be {classes} positive numbers, one for each row of probabilities; "
            f"got {class_shares!r}."
        )

    rng = np.random.default_rng(check_count("seed", seed, 0))
    y = rng.choice(classes, n, p=shares / shares.sum())
    X = np.empty((n, p), np.int8)
    X[:, :active] = rng.random((n, active)) < rates[y]
    others, step = others.astype(np.float32), max(1, (1 << 20) // p)
    for start in range(0, n, step):
        rows = X[start : start + step, active:]
        np.less(rng.random(rows.shape, np.float32), others, out=rows.view(bool))
    return Simulation(X, y, np.arange(active))


def _probabilities(name: str, given: Any) -> np.ndarray:
    values = np.asarray(given, float)
    if len(stray := values[~((values >= 0) & (values <= 1))]):
        raise ValueError(f"{name} must lie between 0 and 1; got {some(stray)}.")
    return values


def selection_metrics(result: Any, active: Any) -> dict[str, float]:
    """How well a `screen` result found the `active` features.

    Parameters
    ----------
    result : ScreenResult
    active : positions, names or a mask of the features that truly depend on y

    Returns
    -------
    dict
        MMS: how far down the ranking the last active feature is. P: 1 if that is within
        floor(n / ln n). The rest describe `result.selected`, for which the paper uses
        `keep="ratio"`. MS: its size. dc and di: how many in it are active, and are not. CZ: the
        share of inactive features left out. IZ: the share of active features left out. CP1: 1 if
        it holds every active feature. CP2: the share of them that it holds.

    Examples
    --------
    >>> import screenfit as sf
    >>> X, y, active = sf.simulate(n=2000, p=500)
    >>> sf.selection_metrics(sf.screen(X, y), active)["MMS"] == len(active)
    True
    """
    if not hasattr(result, "ranking"):
        raise TypeError(f"result must come from screen(X, y); got a {type(result).__name__}.")
    ranking, selected = to_host(result.ranking), to_host(result.selected)
    is_active = np.zeros(len(ranking), bool)
    is_active[Legend(len(ranking), result.names).find("active", active)] = True
    wanted, width, rows = int(is_active.sum()), len(ranking), int(to_host(result.n_obs).max())
    if wanted == 0:
        raise ValueError("active is empty. Give the features that truly depend on y.")
    reach = int(np.flatnonzero(is_active[ranking])[-1]) + 1
    correct = int(is_active[selected].sum())
    incorrect = len(selected) - correct
    return {
        "MMS": reach,
        "P": int(reach <= rows / math.log(max(rows, 2))),
        "MS": len(selected),
        "dc": correct,
        "di": incorrect,
        "CZ": 1 - incorrect / (width - wanted) if width > wanted else math.nan,
        "IZ": (wanted - correct) / wanted,
        "CP1": int(correct == wanted),
        "CP2": correct / wanted,
    }
