"""The n-gram table of a model's own text. It holds no user's data, so it is cached on disk and shared by all."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastdecode.models.disk_cache import get_cache_path, replace_file
from fastdecode.speculative import ngram_table
from fastdecode.speculative.ngram_table import TOP_COUNT, NgramTable
from fastdecode_kernels.speculative import constants

_FORMAT_VERSION = 1
_FREQUENT_COUNT = 4


def get_table_path(config: Any) -> Path:
    sizes = [getattr(config.get_text_config(decoder=True), name, None) for name in ("vocab_size", "hidden_size")]
    return get_cache_path("drafts", (_FORMAT_VERSION, config.name_or_path, config.model_type, sizes), ".npy")


def build_warm_table(texts: Iterable[tuple[Sequence[int], np.ndarray, np.ndarray]]) -> NgramTable:
    """Each text is its token ids, and the top token ids and probabilities [N, TOP_COUNT] for the last N of them.

    An n-gram gets the mean of its distributions. Of two that share a slot, the more frequent one stays.
    """
    parts = []
    for text, token_ids, probs in texts:
        suffixes = ngram_table.get_suffixes(text, len(text) - len(probs), constants.TABLE_ORDER_COUNT)
        parts.append((ngram_table.compute_keys(suffixes), token_ids, probs))
    keys, token_ids, probs = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    probs = ngram_table.sharpen_probs(probs, ngram_table.GREEDY_EXPONENT)
    summaries = [_average_distributions(order_keys, token_ids, probs) for order_keys in keys.T]
    keys, counts, token_ids, probs = (np.concatenate(arrays) for arrays in zip(*summaries, strict=True))
    table = NgramTable.create_empty(2 ** min(constants.MAX_SLOT_BITS, (2 * len(keys)).bit_length()))
    order = np.lexsort((-np.arange(len(keys)), counts))
    table.store_rows(keys[order, None], counts[order] >= _FREQUENT_COUNT, token_ids[order], probs[order])
    return table


def _average_distributions(keys: np.ndarray, token_ids: np.ndarray, probs: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distinct `keys`, their counts, and the top token ids and mean probabilities of each."""
    keys, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    pairs, pair_indices = np.unique(groups[:, None] * constants.MAX_VOCAB_SIZE + token_ids, return_inverse=True)
    groups, token_ids = np.divmod(pairs, constants.MAX_VOCAB_SIZE)
    means = np.bincount(pair_indices.ravel(), probs.ravel()) / counts[groups]
    order = np.lexsort((-means, groups))  # each group has at least TOP_COUNT tokens
    top = order[np.searchsorted(groups, np.arange(len(keys)))[:, None] + np.arange(TOP_COUNT)]
    return keys, counts, token_ids[top], means[top]


def save_warm_table(table: NgramTable, config: Any) -> Path:
    path = get_table_path(config)
    with replace_file(path) as temporary_path:
        np.save(temporary_path, table.rows)
    return path


def load_warm_table(config: Any) -> NgramTable | None:
    """The file is memory-mapped, so loading it does not delay a call."""
    path = get_table_path(config)
    try:
        return _map_file(path, path.stat().st_mtime_ns)
    except OSError:
        return None


@functools.lru_cache(maxsize=8)
def _map_file(path: Path, _modification_time: int) -> NgramTable | None:
    try:
        rows = np.asarray(np.load(path, mmap_mode="r"))
        if rows.dtype != np.int32 or rows.shape[1:] != (constants.ROW_WIDTH,) or len(rows).bit_count() != 1:
            raise ValueError(f"it has the dtype {rows.dtype} and the shape {rows.shape}")
    except (ValueError, EOFError) as error:
        message = f"Cannot read the draft table {path} ({error}). Run `fastdecode warm` again."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return NgramTable(rows)
