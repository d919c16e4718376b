"""Numba kernels for a CPU. They run on torch's OpenMP threads."""
