"""Runs one function over the blocks of X, on threads, on a GPU, from a store or on Dask."""

from .reducers import Concat, Sum, TopK
from .run import ROWS, Cost, Outcome, map_blocks
from .scheduler import Scheduler, one_blas_thread
