"""The results of `scan` and `scan_hits`."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._backend import Array, device_of, pick, t_quantile, to_host
from .._data import check_choice, check_fraction
from .._report import (
    SHOWN_ROWS,
    FeatureResult,
    Table,
    format_label,
    format_pvalues,
    plots,
    plural,
)
from .._stats import CORRECTIONS, adjust, inflation_factor
from .pvalues import Tests
from .run import SCORE, ScanFindings

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class ScanSetting(NamedTuple):
    """What the printed result says of the inputs."""

    rows: int
    n_covariates: int
    classes: np.ndarray | None  # the labels of a lone response that was read as two classes
    findings: ScanFindings


@dataclass(frozen=True, eq=False, repr=False)
class _Tests(FeatureResult):
    coef: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    correlation: Array
    df_resid: Array
    n_obs: Array
    responses: np.ndarray | None
    cov: str
    device: str
    _setting: ScanSetting

    @property
    def model(self) -> str | np.ndarray:
        """Either "linear" or "logistic", or an array of those if the responses differ."""
        kinds = np.where(self._setting.findings.tail == SCORE, "logistic", "linear")
        return str(kinds[0]) if (kinds == kinds[0]).all() else kinds

    def _is_logistic(self) -> np.ndarray:
        """A host mask that broadcasts against `coef`."""
        return self._setting.findings.tail == SCORE

    def conf_int(self, level: float = 0.95) -> Array:
        """Intervals for `coef` along a last axis of 2: from t, or if logistic from the normal."""
        level, device = check_fraction("level", level, 0.95), device_of(self.coef)
        xp = device.xp
        with device.activate():
            df = xp.astype(self.df_resid, xp.float64)
            df = xp.where(device.put(self._is_logistic()), xp.inf, df)
            reach = t_quantile((1 + level) / 2, df) * self.stderr
            reach = xp.where(xp.isnan(self.pvalue), xp.nan, reach)
            return xp.stack([self.coef - reach, self.coef + reach], axis=-1)

    @property
    def odds_ratio(self) -> Array:
        """exp(coef) where the model is logistic, and NaN where it is linear."""
        with (device := device_of(self.coef)).activate():
            xp = device.xp
            return xp.where(device.put(self._is_logistic()), xp.exp(self.coef), xp.nan)

    def _frame(self, feature: np.ndarray, response: np.ndarray | None) -> "pd.DataFrame":
        import pandas as pd

        columns = self._labels(feature, response) | self._legend.loci_at(feature)
        columns |= {name: to_host(getattr(self, name)) for name in Tests._fields}
        if (self._setting.findings.tail == SCORE).any():
            ends = np.where(self._is_logistic()[:, None], to_host(self.conf_int()), np.nan)
            columns["odds_ratio"], ends = to_host(self.odds_ratio), np.exp(np.minimum(ends, 709))
            columns |= {"odds_ratio_lower": ends[..., 0], "odds_ratio_upper": ends[..., 1]}
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()})

    def _labels(self, feature: np.ndarray, response: np.ndarray | None) -> dict[str, np.ndarray]:
        names, most = self._legend.names, len(feature) >= self.n_features
        labels = {"feature": self.names[feature] if most else self._legend.names_at(feature)}
        if names is not None and len(set(map(str, names))) < len(names):
            labels["position"] = feature
        if response is not None:
            labels["response"] = response if self.responses is None else self.responses[response]
        return labels

    def _show(
        self,
        labels: dict[str, Any],
        at: np.ndarray,
        tests: int,
        footer: list[str],
        inflation: float,
    ) -> Table:
        """The results at the flat positions `at`, out of so many `tests`."""
        rows, covariates, classes, findings = self._setting
        used, ratio = findings.rows, "odds_ratio" if (findings.tail == SCORE).all() else "tvalue"
        with device_of(self.coef).activate():
            where = np.unravel_index(at, self.coef.shape)
            *shown, logs, n_obs = (
                to_host(pick(getattr(self, name), *where))
                for name in ("coef", "stderr", ratio, "log_pvalue", "n_obs")
            )
        columns = labels | dict(zip(("coef", "stderr", ratio), shown, strict=True))
        columns["pvalue"] = format_pvalues(logs)
        columns["bonferroni"] = format_pvalues(np.minimum(logs + math.log(max(tests, 1)), 0))
        columns["n_obs"] = n_obs
        header = [
            f"{plural(rows, 'row')}, {plural(covariates, 'covariate term')}, on {self.device}"
        ]
        if classes is not None:
            first, second = map(format_label, classes.tolist())
            header.append(f"y was read as two classes, and is 1 for '{second}' and 0 for '{first}'")
        elif len(used) == 1:
            header.append("y was read as numbers")
        header += findings.describe(self.cov)
        if lost := rows - int(used.min()):
            most = "" if used.min() == used.max() else "up to "
            header.append(f"{most}{plural(lost, 'row')} left out for a missing y or covariate")
        if not math.isnan(inflation):
            footer += [f"The inflation factor λ is {inflation:.2f}, and would be near 1 for noise."]
        against = "" if len(used) == 1 else f" against {plural(len(used), 'response')}"
        return Table(
            f"Scan of {plural(self.n_features, 'feature')}{against}", header, columns, footer
        )


@dataclass(frozen=True, eq=False, repr=False)
class ScanResult(_Tests):
    """The test of each feature's slope. Arrays are (p,), or (p, m) for many responses.

    Attributes
    ----------
    coef, stderr, tvalue, pvalue, log_pvalue
        `coef` is the slope, or the log odds ratio in a logistic model, and `tvalue` is its ratio
        to `stderr`. `pvalue` is two-sided, and by default allows for noise that is not normal, so
        it need not be the tail of `tvalue`. `log_pvalue` is finite where it underflows.
    correlation
        Of the feature and the response, with the covariates projected out of both.
    df_resid, n_obs
        The residual degrees of freedom and the rows of each fit.
    names, responses
        The column names of X, and those of y if it is a frame.
    model, cov
        The kind of model and of standard error.
    """

    @cached_property
    def inflation(self) -> float:
        """The genomic inflation factor λ. Well above 1, it suggests a missing covariate."""
        return inflation_factor(self.log_pvalue)

    def adjusted(self, method: str = "bh") -> Array:
        """P-values adjusted by "bh", "holm" or "bonferroni", all tests being one family."""
        check_choice("method", method, CORRECTIONS)
        return adjust(self.pvalue, method)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each test. A logistic model adds odds ratios and their 95% intervals."""
        return self._frame(*self._pairs_at(np.arange(math.prod(self.coef.shape))))

    def plot(self, kind: str = "manhattan", *, response: Any = None, **options: Any) -> "Axes":
        """Draw a "manhattan" or "qq" plot, and return its Axes. `ax=` draws on one of yours.

        `response` picks one of many, by name or position. Without it the QQ plot pools all tests,
        and the Manhattan plot shows each feature's smallest p-value. The Manhattan plot also takes
        `groups` (chromosomes, say), `positions`, `alpha`, and `label`, how many hits to name.
        """
        check_choice("kind", kind, ["manhattan", "qq"])
        log_pvalue = self.log_pvalue if self.log_pvalue.ndim == 2 else self.log_pvalue[:, None]
        if response is not None:
            at = plots.position_of("response", response, self.responses, log_pvalue.shape[1])
            log_pvalue = log_pvalue[:, at : at + 1]
        log_pvalue = to_host(log_pvalue)
        if kind == "qq":
            return plots.pvalue_qq(log_pvalue, **options)
        tests = int(np.count_nonzero(~np.isnan(log_pvalue)))
        best = np.fmin.reduce(log_pvalue, axis=1)
        return plots.manhattan(best, self._legend, n_tests=tests, **options)

    def _pairs_at(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The feature and the response of the tests at some flat positions."""
        return (at, None) if self.coef.ndim == 1 else np.divmod(at, self.coef.shape[1])

    def _table(self) -> Table:
        keys = np.nan_to_num(to_host(self.log_pvalue).ravel(), nan=np.inf)
        tests, last = int(np.count_nonzero(keys < np.inf)), min(SHOWN_ROWS, len(keys)) - 1
        near = np.flatnonzero(keys <= np.partition(keys, last)[last])  # which spares a sort of all
        best = near[np.argsort(keys[near], stable=True)[:SHOWN_ROWS]]
        hits = np.count_nonzero(keys <= math.log(0.05 / max(tests, 1)))
        footer = [f"{hits:,} of {plural(tests, 'test')} pass Bonferroni at 0.05."]
        if len(keys) > SHOWN_ROWS:
            footer[0] += f" These are the best {SHOWN_ROWS}; to_frame() has all."
        if untested := len(keys) - tests:
            rare = ", too rare" if self.cov == "guarded" else ""
            footer.append(
                f"{untested:,} could not be tested: constant{rare} or determined by the covariates."
            )
        return self._show(self._labels(*self._pairs_at(best)), best, tests, footer, self.inflation)


@dataclass(frozen=True, eq=False, repr=False)
class ScanHits(_Tests):
    """The hits of a scan, best first, with the fields of `ScanResult` as 1-D arrays.

    Attributes
    ----------
    feature, response
        Each hit's column in X and in y. `names[feature]` names the hits.
    coef, stderr, tvalue, pvalue, log_pvalue, correlation, n_obs, df_resid
        As in `ScanResult`, for each hit.
    responses, cov
        As in `ScanResult`.
    n_tests, inflation
        How many tests were made, and the inflation factor λ of an evenly spaced sample of them.
    """

    feature: Array
    response: Array
    n_tests: int
    inflation: float

    def __len__(self) -> int:
        return int(self.feature.shape[0])

    def adjusted(self, method: str = "bh") -> Array:
        """P-values adjusted for all `n_tests`, by "bh", "holm" or "bonferroni".

        "bh" is an upper bound: the tests that were not kept could only lower it.
        """
        check_choice("method", method, CORRECTIONS)
        return adjust(self.pvalue, method, tests=self.n_tests)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each hit, as in `ScanResult`, and its p-value with Bonferroni's adjustment."""
        frame = self._frame(to_host(self.feature), to_host(self.response))
        return frame.assign(bonferroni=to_host(self.adjusted("bonferroni")))

    def _is_logistic(self) -> np.ndarray:
        return super()._is_logistic()[to_host(self.response)]

    def _table(self) -> Table:
        count = min(len(self), SHOWN_ROWS)
        response = to_host(self.response[:count]) if len(self._setting.findings.rows) > 1 else None
        footer = f"{plural(len(self), 'hit')} from {plural(self.n_tests, 'test')}."
        if len(self) > count:
            footer += f" These are the best {count}; to_frame() has all."
        labels = self._labels(to_host(self.feature[:count]), response)
        return self._show(labels, np.arange(count), self.n_tests, [footer], self.inflation)
