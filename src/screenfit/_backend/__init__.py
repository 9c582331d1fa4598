"""The only layer that knows about CuPy, Numba, sparse modules and special functions."""
