"""Compiles portable formulas into kernels, by running them once on arrays of C expressions."""
