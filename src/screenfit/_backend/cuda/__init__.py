"""CuPy kernels and transfers. Each kernel stands in for the `fusable` function of its name."""
