"""The grouped matmul of a mixture of experts."""
