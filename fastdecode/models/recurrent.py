"""The adapter for plain PyTorch modules with a recurrent state, such as an LSTM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel

from fastdecode.models.compat.torch_internals import tree_leaves


class Recurrent(PreTrainedModel, GenerationMixin):
    """Wraps a recurrent language model for `fastdecode.generate`.

    `body(tokens [B, T], state)` returns the last hidden states [B, T, H] and the new state; the initial state is None.
    `head(hidden [B, H])` returns the logits [B, V]. A state is a tensor, or tuples, lists and dicts of tensors, with
    the batch in dimension `state_batch_dim`: 1 for `nn.LSTM` and `nn.GRU`.
    """

    def __init__(
        self,
        body: nn.Module,
        head: Callable[[Tensor], Tensor],
        *,
        state_batch_dim: int = 1,
        eos_token_id: int | list[int] | None = None,
    ) -> None:
        if not isinstance(body, nn.Module):
            raise TypeError(f"body must be a torch.nn.Module, got {type(body).__name__}.")
        super().__init__(PreTrainedConfig(vocab_size=_infer_vocab_size(body, head, state_batch_dim)))
        self.body, self.head, self.state_batch_dim = body, head, state_batch_dim
        self.generation_config = GenerationConfig(eos_token_id=eos_token_id)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        raise ValueError(
            "A Recurrent model outputs greedy, sampling, beam and contrastive search through fastdecode.generate, "
            "with no argument that needs transformers' loop. fastdecode.explain names that argument."
        )

    def _prepare_cache_for_generation(self, *_: Any, **__: Any) -> None:
        """The recurrent state replaces the KV cache."""


def _infer_vocab_size(body: nn.Module, head: Callable[[Tensor], Tensor], state_batch_dim: int) -> int:
    """Runs one small forward pass, which also validates the shapes of the outputs."""
    batch_size, device = 7, next(body.parameters()).device
    with torch.no_grad(), torch.random.fork_rng([device] * (device.type == "cuda")):
        hidden, state = body(torch.zeros(batch_size, 2, dtype=torch.int64, device=device), None)
        if hidden.dim() != 3 or hidden.shape[:2] != (batch_size, 2):
            raise ValueError(
                f"body must return hidden states [B, T, H], got {list(hidden.shape)} for B={batch_size}, T=2."
            )
        for leaf in tree_leaves(state):
            if isinstance(leaf, Tensor) and (
                leaf.dim() <= state_batch_dim or leaf.shape[state_batch_dim] != batch_size
            ):
                raise ValueError(
                    f"state_batch_dim={state_batch_dim} must be the batch dimension of body's state, "
                    f"got a state of {list(leaf.shape)} for B={batch_size}."
                )
        return head(hidden[:, -1]).shape[-1]
