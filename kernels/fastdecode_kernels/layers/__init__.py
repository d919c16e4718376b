"""Kernels for the transformer layers of a pass over a few tokens."""
