"""The result of a call with `return_dict_in_generate`."""

from collections import defaultdict
from typing import Any

from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD


class OutputRecorder:
    """Collects the per-step outputs that the generation config requests."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.records_scores = bool(config.return_dict_in_generate and config.output_scores)
        self._records_logits = bool(config.return_dict_in_generate and config.output_logits)
        records_layers = config.return_dict_in_generate and (config.output_hidden_states or config.output_attentions)
        self.is_active = self.records_scores or self._records_logits or bool(records_layers)
        self._steps: dict[str, list[Any]] = defaultdict(list)

    @property
    def scores(self) -> tuple[Tensor, ...] | None:
        return tuple(self._steps["scores"]) if self.records_scores else None

    def record_step(self, logits: Tensor, scores: Tensor, layer_outputs: dict[str, Any]) -> None:
        outputs = {"scores": scores} if self.records_scores else {}
        for name, value in (outputs | ({"logits": logits} if self._records_logits else {}) | layer_outputs).items():
            self._steps[name].append(value)

    def build_output(self, sequences: Tensor, cache: Any, encoder_outputs: Any) -> Any:
        """`encoder_outputs` is None for a decoder-only model."""
        fields = {name: tuple(values) for name, values in self._steps.items()} | {CACHE_KEYWORD: cache}
        if encoder_outputs is None:
            return GenerateDecoderOnlyOutput(sequences=sequences, **fields)
        return GenerateEncoderDecoderOutput(
            sequences=sequences,
            encoder_attentions=encoder_outputs.get("attentions") if self._config.output_attentions else None,
            encoder_hidden_states=encoder_outputs.get("hidden_states") if self._config.output_hidden_states else None,
            **fields,
        )
