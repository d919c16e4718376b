"""Filtering, sampling and top-k selection over rows of logits."""
