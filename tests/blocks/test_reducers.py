import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from screenfit._backend.devices import CPU
from screenfit._blocks import ROWS, Concat, Cost, Scheduler, TopK, map_blocks
from screenfit._data import read_features
from tests.stores import Chunked


@pytest.mark.parametrize("contain", [np.asarray, sp.csr_array, lambda X: Chunked(X, (9, 7))])
def test_blocks_of_columns_concatenate_and_blocks_of_rows_add(limit_work_space, contain):
    X = np.random.default_rng(0).poisson(0.5, (60, 50))
    limit_work_space(4_000)
    source, scheduler = read_features(contain(X)), Scheduler(CPU)
    side_by_side, added = Concat((50,), CPU), []

    def sums(block):
        return block.floats(np.arange(block.shape[1])).sum(axis=1)

    def cost(whole):
        return Cost(500)

    map_blocks(
        lambda one: [([one.positions], [sums(one)])], source, cost, side_by_side.add, scheduler
    )
    map_blocks(lambda one: [(sums(one),)], source, cost, added.append, scheduler, ROWS)
    assert side_by_side.arrays[0].tolist() == sum(added).tolist() == X.sum(axis=0).tolist()


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 9))
def test_the_best_do_not_depend_on_the_order_of_arrival(seed, count, batches):
    rng = np.random.default_rng(seed)
    keys, best = rng.integers(0, 12, 40).astype(float), TopK(count)
    for numbers in np.array_split(rng.permutation(40), batches):
        best.add(keys[numbers], numbers)
    assert best.best()[1].tolist() == np.argsort(keys, kind="stable")[:count].tolist()
