"""`screen` on a GPU, beside the same work written by hand in PyTorch."""

from functools import partial

import cupy
import cupyx
import numpy as np
import torch
from numpy.testing import assert_allclose

import screenfit as sf

from .harness import Comparison, timed, timed_on_gpu


def genotypes(rows, snps):
    """int8 allele counts on the GPU, and two classes."""
    torch.manual_seed(0)
    frequency = torch.empty(snps, device="cuda").uniform_(0.05, 0.5)
    X = cupy.empty((rows, snps), np.int8)
    for some in torch.from_dlpack(X).split(max(1, (1 << 28) // snps)):
        draws = torch.rand((2, *some.shape), device="cuda") < frequency
        some[:] = draws.sum(0, dtype=torch.int8)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return X, cupy.asarray(np.random.default_rng(0).integers(0, 2, rows))


def torch_g(X, labels, dtype):
    """G of each column for each row of float16 0/1 `labels`, whose last row is all ones."""
    rows, cases = X.shape[0], labels[0].sum(dtype=dtype)
    ones, twos = (
        torch.mm(labels, (k == X).half(), out_dtype=torch.float32).to(dtype) for k in (1, 2)
    )
    totals = [rows - ones[-1] - twos[-1], ones[-1], twos[-1]]
    in_cases = [cases - ones[:-1] - twos[:-1], ones[:-1], twos[:-1]]
    g = 0
    for total, count in zip(totals, in_cases, strict=True):
        for cell, size in [(count, cases), (total - count, rows - cases)]:
            g = g + torch.xlogy(cell, cell * (rows / (size * total.clamp(min=1))))
    return 2 * g


def torch_screen(X, y):
    labels = torch.stack([y, torch.ones_like(y)]).half()
    g = torch.cat([torch_g(some, labels, torch.float64)[0] for some in X.split(32768, dim=1)])
    return g, torch.exp(-g / 2), torch.argsort(g, descending=True)


def torch_permutations(X, y, count):
    shuffled = y[torch.rand((count, len(y)), device="cuda").argsort(dim=1)]
    labels = torch.cat([y[None], shuffled, torch.ones_like(y)[None]]).half()
    matched, best = [], torch.zeros(count, device="cuda")
    for some in X.split(16384, dim=1):
        g = torch_g(some, labels, torch.float32)
        matched.append((g[1:] >= g[0]).sum(dim=0))
        best = torch.maximum(best, g[1:].amax(dim=1))
    return (1 + torch.cat(matched)) / (1 + count), best


def release():
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def resident():
    X, y = genotypes(50_000, 400_000)
    theirs, peer = timed_on_gpu(partial(torch_screen, *map(torch.from_dlpack, (X, y))))
    half = cupy.empty_like(X[:25_000])
    copy = timed_on_gpu(partial(half.data.copy_from_device, X.data, half.nbytes))[0]
    del half
    release()
    for order in "CF":
        X = cupy.asarray(X, order=order)
        ours, result = timed_on_gpu(lambda X=X: sf.screen(X, y))
        assert_allclose(result.statistic.get(), peer[0].cpu(), rtol=1e-6, atol=1e-9)
        work = f"screen: 50,000 x 400,000 int8 (20 GB), {order} order"
        yield Comparison(work, "PyTorch one-hot matmul", ours, theirs, 5)
        yield Comparison(work, "20 GB through memory (a copy of 10 GB)", ours, copy)
    del X
    release()


def permutations():
    X, y = genotypes(5_000, 1_000_000)
    ours, result = timed_on_gpu(lambda: sf.screen(X, y, permutations=10_000))
    tensors = torch.from_dlpack(X), torch.from_dlpack(y)
    theirs, peer = timed_on_gpu(lambda: torch_permutations(*tensors, 10_000))
    assert np.mean(abs(result.perm_pvalue.get() - peer[0].cpu().numpy())) < 0.006  # Monte Carlo
    work = "screen: 5,000 x 1,000,000, 10,000 permutations"
    yield Comparison(work, "PyTorch float16 matmul", ours, theirs, 2)
    release()


def from_host():
    X, y = genotypes(50_000, 100_000)
    expected, pinned = sf.screen(X, y).statistic.get(), cupyx.empty_pinned(X.shape, X.dtype)
    X.get(out=pinned)
    theirs, _ = timed_on_gpu(lambda: X.set(pinned))
    for memory, on_host in [("ordinary", pinned.copy()), ("pinned", pinned)]:
        ours, result = timed_on_gpu(lambda X=on_host: sf.screen(X, y.get(), device="cuda"))
        assert_allclose(result.statistic, expected, rtol=1e-12)
        work = f"screen: 5 GB from {memory} host memory"
        yield Comparison(work, "pinned copy to the GPU", ours, theirs, 1 / 1.3)
    release()


def crossover():
    for rows, snps in [(320, 2_000), (1_000, 10_000), (2_000, 30_000), (5_000, 100_000)]:
        X, y = genotypes(rows, snps)
        on_host = X.get(), y.get()
        theirs, peer = timed(lambda data=on_host: sf.screen(*data, device="cpu"), 0.3)
        for where, data in [("resident", (X, y)), ("from the host", on_host)]:
            ours, result = timed_on_gpu(lambda data=data: sf.screen(*data, device="cuda"), 0.3)
            assert_allclose(cupy.asnumpy(result.log_pvalue), peer.log_pvalue, 1e-9, 1e-9)
            yield Comparison(f"screen: {rows:,} x {snps:,}, {where}", "our CPU path", ours, theirs)


CASES = {
    "screen": resident,
    "permutations": permutations,
    "host": from_host,
    "crossover": crossover,
}
