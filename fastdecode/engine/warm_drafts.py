"""Fills a model's draft table from text that the model writes itself."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastdecode.config import check_integer
from fastdecode.engine.engine import Engine
from fastdecode.engine.self_play import SampledText, sample_texts
from fastdecode.models import families
from fastdecode.speculative import warm_table
from fastdecode.speculative.ngram_table import TOP_COUNT
from fastdecode_kernels.speculative.constants import MAX_VOCAB_SIZE

_MAX_TOKEN_COUNT = 2**22  # several times what fills the table


def warm_drafts(
    model: Any, tokenizer: Any, token_count: int = 2**18, on_progress: Callable[[int], None] | None = None
) -> Path:
    """Samples about `token_count` tokens from `model`, and stores their n-grams for every later use of that model.

    `on_progress` takes the number of tokens so far. Returns the file's path.
    """
    check_integer("token_count", token_count, 1, _MAX_TOKEN_COUNT)
    config = families.unwrap_model(model).config
    engine = Engine(model, tokenizer=tokenizer, speculate=False)
    check_integer("The model's vocabulary size", engine.vocab_size, TOP_COUNT, MAX_VOCAB_SIZE)
    warm_table.get_table_path(config).parent.mkdir(parents=True, exist_ok=True)  # fails before the work
    texts = _limit_texts(sample_texts(engine, tokenizer, TOP_COUNT), token_count, on_progress)
    return warm_table.save_warm_table(warm_table.build_warm_table(texts), config)


def _limit_texts(
    texts: Iterable[SampledText], token_count: int, on_progress: Callable[[int], None] | None
) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
    total_count = 0
    for token_ids, logprobs in texts:
        top_token_ids = np.array([list(entry.top) for entry in logprobs])
        yield token_ids, top_token_ids, np.exp([list(entry.top.values()) for entry in logprobs])
        total_count += len(logprobs)
        if on_progress is not None:
            on_progress(total_count)
        if total_count >= token_count:
            return
