"""Optimized implementations of decoder layers and linear layers."""
