"""The distance between the distributions of generated and human texts."""

from typing import Any

import torch

from fastdecode.metrics.arguments import Texts, import_optional, to_text_list
from fastdecode.models.evaluation import SequenceEvaluator


def mauve(
    judge: Any, tokenizer: Any, texts: Texts, references: Texts, *, max_tokens: int = 1024, seed: int = 25
) -> float:
    """MAUVE in percent, on the judge's last hidden state of each text's first `max_tokens` tokens.

    Its authors use gpt2-large as the judge, and thousands of texts per set. Requires the `mauve` extra.
    """
    compute_mauve = import_optional("mauve", "mauve-text").compute_mauve
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int) or max_tokens < 1:
        raise ValueError(f"max_tokens must be an integer of at least 1, got {max_tokens!r}.")
    evaluator = SequenceEvaluator(judge)
    length = min(max_tokens, evaluator.context_limit or max_tokens)

    def compute_features(name: str, inputs: Texts) -> Any:
        rows = [tokenizer(text, verbose=False)["input_ids"][:length] for text in to_text_list(name, inputs) if text]
        if len(rows) < 2:
            raise ValueError(f"{name} must contain at least 2 non-empty texts, got {len(rows)}. Pass hundreds.")
        return torch.stack([evaluator.evaluate_sequence(row).hidden_states[-1].float().cpu() for row in rows]).numpy()

    features = {
        "p_features": compute_features("references", references),
        "q_features": compute_features("texts", texts),
    }
    return 100 * float(compute_mauve(**features, seed=seed, verbose=False).mauve)
