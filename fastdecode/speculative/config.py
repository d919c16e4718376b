"""The validated speculation options of a call or an engine."""

from dataclasses import dataclass
from typing import Any

from fastdecode.config import check_integer
from fastdecode_kernels.speculative.constants import MAX_TREE_SIZE


@dataclass(frozen=True, kw_only=True)
class SpeculationConfig:
    node_count: int | None = None  # of each row's tree; None lets the controller choose
    max_depth: int = MAX_TREE_SIZE
    assistant_model: Any = None
    assistant_token_count: int = 16  # the most that the assistant drafts for one pass
    assistant_min_prob: float = 0.0  # it stops after a token with a lower probability


def build_speculation_config(speculate: Any, assistant_model: Any = None) -> SpeculationConfig | None:
    """None if `speculate` turns speculation off."""
    node_count = None if speculate is None or speculate is True else 1 if speculate is False else speculate
    if node_count is not None and check_integer("speculate", node_count, 1, MAX_TREE_SIZE) == 1:
        if assistant_model is not None:
            raise ValueError(f"speculate={speculate} disables the drafts of assistant_model. Remove one of them.")
        return None
    return SpeculationConfig(node_count=node_count and int(node_count), assistant_model=assistant_model)
