"""Upper tails of the chi-square, t and F distributions, with logs that stay finite."""

import math
from collections.abc import Callable

import numpy as np

from .devices import CPU, Array, device_of, namespace, to_host
from .dispatch import EVERY_AXIS, LOOKUP, fusable, fused, is_large
from .ops import any_true, gather, special

UNDERFLOW = 1e-280  # below this a tail is taken in logs
FRACTION_TERMS = 24  # so far out, continued fractions converge within a few terms
MAX_SERIES_DF = 40
MAX_SERIES_STATISTIC = 1e12
LEAST_SHAPE = 8
# Horner's rule for the chi-square series: at each step, the factor for each df. 0 until it starts.
SERIES_FACTORS = np.array(
    [
        [2 / (2 * step + df % 2) * (step < df // 2) for df in range(MAX_SERIES_DF + 1)]
        for step in range(MAX_SERIES_DF // 2 - 1, 0, -1)
    ]
)


def chi2_log_tail(statistic: Array, df: Array, most: float = math.inf) -> Array:
    """ln P(chi-square > statistic), for float64 arrays of one shape and whole df >= 1.

    `most` is a bound on df, which spares the host a wait for a GPU to find their range.
    """
    device = device_of(statistic)
    xp = device.xp
    if math.prod(statistic.shape) == 0:
        return statistic
    is_bounded = most <= MAX_SERIES_DF and not device.threaded
    lowest, highest = (1, int(most)) if is_bounded else (int(xp.min(df)), int(xp.max(df)))
    if highest <= MAX_SERIES_DF:
        factors = device.put(SERIES_FACTORS[MAX_SERIES_DF // 2 - highest // 2 :])
        return _log_gamma_series(statistic, df, factors, lowest * (lowest == highest))
    half = xp.maximum(statistic, 0.0) / 2
    if lowest > MAX_SERIES_DF:
        return _finite_log(special("gammaincc", df / 2, half), _log_gamma_fraction, df / 2, half)
    log_tail = xp.empty_like(half)
    for chosen in (df <= MAX_SERIES_DF, df > MAX_SERIES_DF):
        log_tail[chosen] = chi2_log_tail(statistic[chosen], df[chosen])
    return log_tail


@fusable("special", when=lambda tvalue, df: is_large(tvalue.size, 1 << 14))
def t_tail(tvalue: Array, df: Array | float) -> tuple[Array, Array]:
    """The two-sided p-value of t and its natural log. NaN in either argument gives NaN.

    With a = df / 2 and d = ln(1 + t^2 / df), the tail is proportional to the integral from d of
    exp(-(a - 1/4) s) (2 sinh(s / 2))^(-1/2). The kernels expand the second factor in s, which
    gives erfc and its recurrence, and keep exp(-(a - 1/4) d) apart. Where d > 1 or a < LEAST_SHAPE
    they use the incomplete beta function's power series (DLMF 8.17.8 and 8.17.20).
    """
    if device_of(tvalue) is CPU:
        import scipy.special

        tail = 2 * scipy.special.stdtr(df, -np.abs(tvalue))
        if not any_true(tail < UNDERFLOW):
            return tail, np.log(tail)
    return f_tail(tvalue * tvalue, 1.0, df)


def sinh_series(terms: int = 11) -> np.ndarray:
    """The coefficients of (sinh(s / 2) / (s / 2))^(-1/2) in s^2, by Miller's rule for powers."""
    base, series = [1 / (4**n * math.factorial(2 * n + 1)) for n in range(terms)], [1.0]
    for n in range(1, terms):
        series.append(sum((k / 2 - n) * base[k] * series[n - k] for k in range(1, n + 1)) / n)
    return np.array(series)


def f_tail(fvalue: Array, df_num: Array | float, df_denom: Array | float) -> tuple[Array, Array]:
    """P(F > fvalue) and its natural log. The degrees of freedom broadcast against `fvalue`."""
    device = device_of(fvalue)
    xp = device.xp
    a, b = device.put(df_denom, xp.float64) / 2, device.put(df_num, xp.float64) / 2
    ratio = xp.maximum(fvalue, 0.0) * (b / a)
    # Near 1 the incomplete beta function's argument loses digits, so take the other side there.
    near = ratio * (a + 1) < b + 1
    side = special(
        "betainc",
        xp.where(near, b, a),
        xp.where(near, a, b),
        xp.where(near, ratio, 1.0) / (1 + ratio),
    )
    tail = xp.where(near, 1 - side, side)
    return tail, _finite_log(tail, _log_beta_fraction, a, b, ratio)


def t_quantile(probability: float, df: Array) -> Array:
    """The t quantile for each df. CuPy has none, but the distinct df are few, so SciPy serves."""
    from scipy.special import stdtrit

    on_host = to_host(df)
    distinct, position = np.unique(on_host, return_inverse=True)
    quantiles = stdtrit(distinct.astype(float), probability)[position]
    return device_of(df).put(np.asarray(quantiles).reshape(on_host.shape))


def _finite_log(tail: Array, far_log: Callable[..., Array], *arguments: Array) -> Array:
    """ln(tail), from `far_log(*arguments)` where the tail underflows."""
    xp = namespace(tail)
    far = tail < UNDERFLOW
    log_tail = xp.asarray(xp.log(tail))
    if xp.any(far):
        log_tail[far] = far_log(*(xp.broadcast_to(one, tail.shape)[far] for one in arguments))
    return log_tail


@fused(EVERY_AXIS, factors=LOOKUP)
def _log_gamma_series(statistic: Array, df: Array, factors: Array, shared: int) -> Array:
    """For whole df the tail is exp(-half) times a finite sum (Abramowitz and Stegun 26.4.4-5).

    `factors` are the last rows of SERIES_FACTORS, and `shared` is the df of all, or else 0.
    """
    xp = namespace(statistic)
    half = xp.maximum(statistic, 0.0) / 2
    if shared == 2:
        return -half
    whole: Array = shared or xp.astype(df, xp.int64)
    # Past this bound the sum could overflow, and it no longer matters beside exp(-half).
    bounded = xp.minimum(half, MAX_SERIES_STATISTIC)
    total: Array = 1.0
    for step in range(-factors.shape[0], 0):
        total = total * bounded
        total *= float(SERIES_FACTORS[step, whole]) if shared else gather(factors[step, :], whole)
        total += 1.0

    def odd_sum(total: Array, bounded: Array, several: Array) -> Array:
        root = xp.sqrt(bounded)
        return special("erfcx", root) + root * (2 / math.sqrt(math.pi)) * (total * several)

    if shared:
        total = odd_sum(total, bounded, float(whole > 1)) if whole % 2 else total
    else:
        total, odd = total + xp.zeros_like(half), whole % 2 == 1
        total[odd] = odd_sum(total[odd], bounded[odd], xp.astype(whole[odd] > 1, xp.float64))
    return xp.minimum(xp.log(total) - half, 0.0)


def _log_gamma_fraction(a: Array, x: Array) -> Array:
    """ln Q(a, x) for x well above a, by Legendre's continued fraction."""
    xp = namespace(x)
    rest = xp.zeros_like(x)
    for k in range(FRACTION_TERMS, 0, -1):
        rest = k * (a - k) / (x + 2 * k + 1 - a + rest)
    return a * xp.log(x) - x - special("gammaln", a) - xp.log(x + 1 - a + rest)


def _log_beta_fraction(a: Array, b: Array, ratio: Array) -> Array:
    """ln I_x(a, b) at x = 1 / (1 + ratio), far in the lower tail (DLMF 8.17.22)."""
    xp = namespace(ratio)
    x = 1 / (1 + ratio)
    rest = xp.ones_like(x)
    for m in range(FRACTION_TERMS, -1, -1):
        rest = 1 - (a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1) * rest)
        if m:
            rest = 1 + m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m) * rest)
    log_front = -a * xp.log1p(ratio) - b * xp.log1p(1 / ratio) - special("betaln", a, b)
    return log_front - xp.log(a * rest)
