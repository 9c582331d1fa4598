"""`scan` on a GPU beside residualising and correlating in PyTorch, as tensorQTL does."""

import screenfit as sf

from .harness import Comparison, timed_on_gpu

ROWS, SNPS, COVARIATES, RESPONSES = 5_000, 1_000_000, 10, 100
TORCH_BLOCK = 100_000  # a float64 copy of all the SNPs would take 40 GB


def study(responses):
    import cupy

    rng = cupy.random.default_rng(0)
    frequency = 0.05 + 0.45 * rng.random(SNPS, cupy.float32)
    X = cupy.empty((ROWS, SNPS), cupy.int8)
    for start in range(0, ROWS, 100):
        X[start : start + 100] = (rng.random((2, 100, SNPS), cupy.float32) < frequency).sum(axis=0)
    covariates = rng.standard_normal((ROWS, COVARIATES))
    Y = 0.2 * X[:, :responses] + covariates[:, :1] + rng.standard_normal((ROWS, responses))
    return X, Y, covariates


def torch_scan(X, Y, covariates):
    """Slopes, errors and t values in float64. PyTorch has no t distribution, so no p-values."""
    import torch

    basis = torch.linalg.qr(torch.cat([torch.ones_like(Y[:, :1]), covariates], 1)).Q
    df = len(Y) - basis.shape[1] - 1

    def residualise(values):
        values.addmm_(basis, basis.T @ values, alpha=-1)
        return values, torch.linalg.vector_norm(values, dim=0)

    y, y_norm = residualise(Y.clone())
    y /= y_norm
    pieces = []
    for block in X.split(TORCH_BLOCK, dim=1):
        x, x_norm = residualise(block.double())
        r = (x.T @ y) / x_norm[:, None]
        slope, t = r * (y_norm / x_norm[:, None]), r * torch.sqrt(df / (1 - r * r))
        pieces.append((slope, slope / t, t))
    return [torch.cat(field) for field in zip(*pieces, strict=True)]


def scan():
    import cupy
    import torch

    X, Y, covariates = study(RESPONSES)
    for count, target in [(RESPONSES, 2), (1, None)]:
        y = Y[:, :count].copy()
        # The peer fits the plain linear model, to which the default may add a spline.
        seconds, result = timed_on_gpu(
            lambda y=y: sf.scan(X, y, covariates=covariates, cov="classical")
        )
        tensors = [torch.from_dlpack(one) for one in (X, y, covariates)]
        peer_seconds, expected = timed_on_gpu(lambda tensors=tensors: torch_scan(*tensors))
        assert cupy.allclose(result.tvalue, cupy.from_dlpack(expected[2]), 1e-9, 1e-9)
        del result, expected
        torch.cuda.empty_cache()
        work = f"scan, {count} response{'s' * (count > 1)}"
        yield Comparison(work, "PyTorch, float64, no p-values", seconds, peer_seconds, target)


CASES = {"scan": scan}
