"""The t tail, by the expansion that `_backend/tails.py` describes."""

from typing import Any

import cupy

from ..devices import Array
from ..tails import LEAST_SHAPE, sinh_series

_SERIES = sinh_series().tolist()

EXPANSION = f"""
// The scaled tail. `norm` becomes the expansion's value at t = 0.
__device__ double expansion(double distance, double shape, double& norm) {{
    const double series[] = {{{", ".join(map(repr, _SERIES))}}};
    const double rate = shape - 0.25, exponent = rate * distance, step = 1 / (rate * rate);
    const double root = sqrt(exponent);
    double gamma = erfcx(root), whole = 1, source = root * 0.5641895835477563, total = gamma;
    norm = 1;
    #pragma unroll
    for (int at = 1; at < {len(_SERIES)}; ++at) {{
        const double order = 2 * at - 1.5;
        gamma = (order * (order + 1) * gamma + source * (exponent + order + 1)) * step;
        whole *= order * (order + 1) * step;
        source *= distance * distance;
        total += series[at] * gamma;
        norm += series[at] * whole;
        if (fabs(series[at] * gamma) < 1e-14 * total) break;
    }}
    return total / norm;
}}

__device__ double log_t_tail(double t, double df) {{
    const double distance = log1p(t * t / df);
    if (!(df > 0 && distance >= 0)) return nan("");
    const int steps = df < 2 * {LEAST_SHAPE} ? (int)ceil({LEAST_SHAPE} - df / 2) : 0;
    double shape = df / 2 + steps, norm, total = expansion(distance, shape, norm);
    if (distance > 1 || steps) {{
        const double x = exp(-distance);
        double front = sqrt(-expm1(-distance) * sqrt(x) * (shape - 0.25) * 0.3183098861837907);
        front /= shape * norm;
        if (distance > 1) {{
            total = 0;
            for (double term = front, order = shape; term > 1e-17 * front;) {{
                total += term;
                order += 1;
                term *= x * (order - 0.5) / order;
            }}
        }}
        for (int at = 0; at < steps; ++at) {{
            front *= shape / (shape - 0.5);
            shape -= 1;
            total = total * x + front;
        }}
    }}
    const double found = log(total) - (shape - 0.25) * distance;
    return found > 0 ? 0.0 : found;
}}
"""

_t_tail = cupy.ElementwiseKernel(
    "float64 t, float64 df",
    "float64 tail, float64 log_tail",
    "const double found = log_t_tail(t, df); log_tail = found; tail = exp(found);",
    "screenfit_t_tail",
    preamble=EXPANSION,
)


def t_tail(tvalue: Array, df: Any) -> tuple[Array, Array]:
    degrees = df.astype(cupy.float64, copy=False) if isinstance(df, cupy.ndarray) else float(df)
    return tuple(_t_tail(tvalue, degrees))
