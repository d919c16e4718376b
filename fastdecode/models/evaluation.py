"""One forward pass over a complete sequence, for metrics and calibration."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdecode.models import families
from fastdecode.models.compat.torch_internals import unwrap_compiled
from fastdecode.models.recurrent import Recurrent
from fastdecode.models.view import create_view


class SequenceOutput(NamedTuple):
    logits: Tensor  # [T, V]: row t predicts token t + 1
    hidden_states: Tensor  # [T, H], after the final norm


class SequenceEvaluator:
    """Runs a view in eval mode, so that it adds no hooks to the user's model and consumes no random numbers."""

    def __init__(self, model: Any) -> None:
        if not hasattr(model, "modules") or not hasattr(families.unwrap_model(model), "generation_config"):
            raise TypeError(
                f"model must be a transformers language model or a fastdecode.Recurrent, got {type(model).__name__}."
            )
        self.view = create_view(unwrap_compiled(model)).eval()
        self.base_model = families.unwrap_model(self.view)
        if self.base_model.main_input_name != "input_ids":
            raise ValueError(
                f"model must take text, but {type(self.base_model).__name__} takes {self.base_model.main_input_name}."
            )
        self.is_encoder_decoder: bool = self.base_model.config.is_encoder_decoder
        self.context_limit = families.get_context_limit(self.base_model.config)

    @property
    def start_token_id(self) -> int:
        """The decoder start token, or else BOS, EOS or 0."""
        names = ("decoder_start_token_id",) * self.is_encoder_decoder + ("bos_token_id", "eos_token_id")
        ids = (getattr(self.base_model.generation_config, name) for name in names)
        return int(torch.as_tensor(next((token_id for token_id in ids if token_id is not None), 0)).flatten()[0])

    @torch.no_grad()
    def evaluate_sequence(self, ids: Any, source: Any = None) -> SequenceOutput:
        """`ids` [T] has no padding. `source` [S] is the encoder's input, and defaults to `ids`."""
        ids = self._convert_to_batch(ids)
        if self.context_limit is not None and ids.shape[1] > self.context_limit:
            raise ValueError(
                f"The sequence has {ids.shape[1]} tokens, more than the model's context of {self.context_limit}."
            )
        if isinstance(self.base_model, Recurrent):
            hidden_states = self.base_model.body(ids, None)[0][0]
            return SequenceOutput(self.base_model.head(hidden_states), hidden_states)
        input_ids = ids if source is None else self._convert_to_batch(source)
        decoder_inputs = {"decoder_input_ids": ids} if self.is_encoder_decoder else {}
        outputs = self.view(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            use_cache=False,
            output_hidden_states=True,
            **decoder_inputs,
        )
        layers = outputs.decoder_hidden_states if self.is_encoder_decoder else outputs.hidden_states
        positions = slice(-ids.shape[1], None)  # excludes a soft prompt's virtual tokens
        return SequenceOutput(outputs.logits[0, positions], layers[-1][0, positions])

    def _convert_to_batch(self, ids: Any) -> Tensor:
        row = torch.as_tensor(ids, device=self.base_model.device)
        if row.dim() != 1 or not len(row) or row.is_floating_point():
            raise ValueError(f"A sequence must be one row of token ids, got {row.dtype} of shape {list(row.shape)}.")
        return row[None]
