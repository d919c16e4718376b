"""Metrics and plots for generated text."""

from fastdecode.metrics.distribution import mauve
from fastdecode.metrics.likelihood import coherence, perplexity
from fastdecode.metrics.plot import plot_similarity
from fastdecode.metrics.repetition import diversity, rep_n, repeated_spans, words
from fastdecode.metrics.similarity import isotropy, token_similarity

__all__ = [
    "coherence",
    "diversity",
    "isotropy",
    "mauve",
    "perplexity",
    "plot_similarity",
    "rep_n",
    "repeated_spans",
    "token_similarity",
    "words",
]
