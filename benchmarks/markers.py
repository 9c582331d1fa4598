"""`markers` beside scanpy's `rank_genes_groups`."""

import numpy as np
import pandas as pd
from scipy import sparse

import screenfit as sf

from .harness import Comparison, timed, timed_once


def simulate_cells(cells=50_000, genes=20_000, types=20, markers=20):
    """Log-normalised counts, about 5% filled. Also gives the markers of each type."""
    import anndata

    rng = np.random.default_rng(0)
    y = rng.choice(types, cells, p=rng.dirichlet(np.full(types, 3)))
    rates = np.tile(rng.lognormal(-4.0, 1.95, genes), (types, 1))
    planted = rng.choice(genes, (types, markers), replace=False)
    rates[np.arange(types)[:, None], planted] += 5
    edges, rows = (rates / rates.sum(axis=1, keepdims=True)).cumsum(axis=1), []
    for number, depth in zip(y, rng.lognormal(7.4, 0.3, cells), strict=True):
        drawn = edges[number].searchsorted(np.sort(rng.random(int(depth))))
        rows.append(np.unique(drawn.astype(np.int32), return_counts=True))
    values = np.concatenate([np.log1p(1e4 * one / one.sum(), dtype="f4") for _, one in rows])
    starts = np.cumsum([0, *(len(one) for one, _ in rows)], dtype=np.int32)
    X = sparse.csr_matrix(
        (values, np.concatenate([one for one, _ in rows]), starts), (cells, genes)
    )
    types_of = pd.DataFrame({"type": pd.Categorical(y.astype(str))}, np.arange(cells).astype(str))
    return anndata.AnnData(X, types_of), {
        str(k): set(map(str, own)) for k, own in enumerate(planted)
    }


def scanpy_markers(data, key, method):
    """The names of each group's best 20 genes."""
    import scanpy

    scanpy.tl.rank_genes_groups(data, key, method=method, n_genes=20)
    found = data.uns["rank_genes_groups"]["names"]
    return {label: set(found[label]) for label in found.dtype.names}


def markers():
    data, planted = simulate_cells()

    def check(found):
        assert np.mean([len(found[label] & own) for label, own in planted.items()]) >= 18

    ours, result = timed(lambda: sf.markers(data, data.obs["type"]))
    check(result.to_frame().groupby("class").feature.agg(set))
    work = f"markers: 50,000 x 20,000 CSR, {data.X.nnz / 1e9:.1%} filled, 20 classes"
    for method, target in [("t-test", 3), ("wilcoxon", 20)]:
        theirs, found = timed_once(lambda method=method: scanpy_markers(data, "type", method))
        check(found)
        yield Comparison(work, f"scanpy, `{method}`", ours, theirs, target)


def pbmc_overlap():
    """Prints how many of each cell type's 20 markers scanpy also gives, on its bundled data."""
    import scanpy

    data = scanpy.datasets.pbmc68k_reduced()
    types = data.obs["bulk_labels"]
    ours = sf.markers(data.raw, types).to_frame()
    ttest, wilcoxon = (scanpy_markers(data, "bulk_labels", one) for one in ("t-test", "wilcoxon"))
    for label, cells in types.value_counts().items():
        own = ours[ours["class"] == label]
        assert (own.adjusted <= 0.05).sum() == 20
        shared = [len(set(own.feature) & one[label]) for one in (wilcoxon, ttest)]
        row = label, cells, ", ".join(own.feature[:3]), *shared
        print("|", " | ".join(map(str, [*row, len(ttest[label] & wilcoxon[label])])), "|")


CASES = {"markers": markers}

if __name__ == "__main__":
    pbmc_overlap()
