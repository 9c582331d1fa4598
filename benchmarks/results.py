"""What users do with a large result, beside plain pandas and matplotlib.

python -m benchmarks.results [FEATURES]
"""

import io
import pickle
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import screenfit as sf

from .harness import duration, timed


def saved(draw):
    figure = Figure()
    draw(figure.subplots())
    figure.savefig(io.BytesIO())


def main(features=1_000_000):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (24, features), dtype=np.int8)
    screened, scanned = sf.screen(X, np.arange(24) % 2), sf.scan(X, rng.normal(size=24))
    frame = screened.to_frame()
    columns = {name: frame[name].to_numpy() for name in frame.columns[1:]}
    jobs = {
        "`print`": (lambda: repr(screened), lambda: repr(frame.nsmallest(10, "pvalue"))),
        "`to_frame()`": (
            lambda: replace(screened).to_frame(),  # a copy has not cached its names
            lambda: pd.DataFrame({"feature": [f"x{at}" for at in range(features)], **columns}),
        ),
        "Pickling": (lambda: pickle.dumps(screened), lambda: pickle.dumps(frame)),
        "Manhattan plot": (
            lambda: saved(lambda ax: scanned.plot(ax=ax)),
            lambda: saved(lambda ax: ax.plot(-np.log10(scanned.pvalue), ".")),
        ),
    }
    print(f"| With {features:,} features | screenfit | Peer |\n|---|---|---|")
    for name, calls in jobs.items():
        print(f"| {name} |", *(f"{duration(timed(call, 0.5)[0])} |" for call in calls), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
