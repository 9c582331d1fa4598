"""Runs one function over the blocks of X, on threads, on a GPU, from a store or on Dask."""

from .reducers import Concat, TopK
from .run import ROWS, Cost, Outcome, map_blocks
from .scheduler import Scheduler, limit_blas
