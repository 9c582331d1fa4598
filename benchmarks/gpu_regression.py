"""Batched ols on a GPU beside PyTorch, which gives coefficients and errors but no p-values."""

from .harness import Comparison, timed_on_gpu
from .regression import check, ours


def batch():
    import cupy
    import torch

    random = cupy.random.default_rng(0)
    X = random.standard_normal((1_000_000, 100, 5))
    y = random.standard_normal(X.shape[:2]) + 0.3 * X[:, :, 0]
    # The peers get their column of ones for nothing.
    response = torch.from_dlpack(y)[:, :, None]
    design = torch.cat([torch.ones_like(response), torch.from_dlpack(X)], dim=2)

    def by_lstsq():
        return (torch.linalg.lstsq(design, response).solution[:, :, 0],)

    def by_cholesky():
        lower = torch.linalg.cholesky_ex(design.mT @ design).L
        identity = torch.eye(6, dtype=lower.dtype, device=lower.device)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        effects = (inverse * (response.mT @ design)).sum(2)
        rss = torch.linalg.vector_norm(response, dim=(1, 2)) ** 2 - effects.square().sum(1)
        stderr = (inverse.square().sum(1) * rss[:, None] / 94).sqrt()
        return (inverse * effects[:, :, None]).sum(1), stderr

    seconds, found = timed_on_gpu(lambda: ours(X, y))
    for name, peer in (
        ("PyTorch, stacked Cholesky", by_cholesky),
        ("`torch.linalg.lstsq` (coefficients only)", by_lstsq),
    ):
        peer_seconds, expected = timed_on_gpu(peer, 0.3)
        check([one.get() for one in found[: len(expected)]], [one.cpu() for one in expected])
        yield Comparison("ols: 1,000,000 fits of 100 x 5", name, seconds, peer_seconds, 2)


CASES = {"batch": batch}
