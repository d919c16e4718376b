"""Benchmark cases and their prompts."""

import re
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

_METHOD_SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "top-k": {"do_sample": True, "temperature": 1.0, "top_k": 50, "top_p": 1.0},
    "top-p": {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 0.95},
    "beam": {"do_sample": False, "num_beams": 4},
}


@dataclass(frozen=True)
class BenchmarkCase:
    method: str  # greedy, top-k, top-p, beam, or contrastive-K
    batch_size: int
    prompt_length: int
    output_length: int

    def __post_init__(self) -> None:
        if self.method not in _METHOD_SETTINGS and not re.fullmatch(r"contrastive-[1-9]\d*", self.method):
            raise ValueError(f"method must be {', '.join(_METHOD_SETTINGS)} or contrastive-K, got {self.method!r}.")
        for name in ("batch_size", "prompt_length", "output_length"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}.")

    @property
    def is_contrastive(self) -> bool:
        return self.method.startswith("contrastive")

    @property
    def settings(self) -> dict[str, Any]:
        """Arguments of `generate`. EOS is suppressed, so every implementation generates `output_length` tokens."""
        common = {"num_beams": 1, "min_new_tokens": self.output_length, "max_new_tokens": self.output_length}
        if self.is_contrastive:
            return common | {"do_sample": False, "penalty_alpha": 0.6, "top_k": int(self.method.split("-")[1])}
        return common | _METHOD_SETTINGS[self.method]


HEADLINE_CASES = [
    BenchmarkCase(method, batch_size, prompt_length, 64)
    for batch_size, prompt_length in ((1, 32), (1, 512), (8, 128))
    for method in ("contrastive-4", "greedy", "top-p")
]


def tokenize_corpus(tokenizer: Any) -> list[int]:
    """Token ids of English prose that needs no download: the language reference of the running Python version."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split()[:20000])
    return tokenizer(re.sub(r"[*=-]{3,}", "", text), add_special_tokens=False, verbose=False)["input_ids"]


def slice_corpus(corpus: list[int], start: int, length: int) -> list[int]:
    """`length` token ids from index `start`, wrapping around at the end of `corpus`."""
    return [corpus[index % len(corpus)] for index in range(start, start + length)]


def build_prompts(corpus: list[int], case: BenchmarkCase) -> list[list[int]]:
    """A different slice of `corpus` for each row."""
    return [slice_corpus(corpus, row * 997, case.prompt_length) for row in range(case.batch_size)]
