"""Decoding for models that cannot use the paged KV cache."""
