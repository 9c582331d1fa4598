"""Runs one function over the blocks of X, on threads, on a GPU, from a store or on Dask."""

from .run import Scheduler, one_blas_thread, run_columns
