"""The copied-cache adapter: each candidate is a row of its own, through the model's own generation methods."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, EncoderDecoderCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from fastdecode.dropin.fallback.adapter import ModelAdapter, PrefillOutput, build_repeated_indices
from fastdecode.models import families
from fastdecode.models.compat import transformers_internals as internals
from fastdecode.models.view import create_view

_SHARED_CROSS_ATTENTION = "fastdecode_shared_cross_attention"

# Inputs that have one row for each row of the batch, and do not otherwise depend on it.
_PER_ROW_INPUTS = ("attention_mask", "decoder_attention_mask", "position_ids", "inputs_embeds")


def _compute_shared_cross_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Where several rows of one token share a row of keys, they attend as that row's queries."""
    candidate_count = len(query) // len(key)
    if candidate_count == 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    query = query[:, :, 0].unflatten(0, (-1, candidate_count)).transpose(1, 2)
    mask = None if attention_mask is None else attention_mask[::candidate_count]
    output, _ = sdpa_attention_forward(module, query, key, value, mask, **(kwargs | {"is_causal": False}))
    return output.flatten(0, 1)[:, None], None


def create_copied_cache_view(model: Any) -> Any:
    """The view of `model` on which this adapter is fastest."""
    if (
        model.config.model_type not in families.SHARED_CROSS_ATTENTION_TYPES
        or internals.get_attention_implementation(model.config) != "sdpa"
    ):
        return create_view(model)
    AttentionInterface.register(_SHARED_CROSS_ATTENTION, _compute_shared_cross_attention)
    AttentionMaskInterface.register(_SHARED_CROSS_ATTENTION, sdpa_mask)
    return create_view(model, _SHARED_CROSS_ATTENTION)


class CopiedCacheAdapter(ModelAdapter):
    """`input_ids` and `model_kwargs` are as transformers prepared them, with each prompt `repeat_count` times."""

    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        config: Any,
        model_kwargs: dict[str, Any],
        repeat_count: int,
        is_contrastive: bool,
        returns_cache: bool,
    ) -> None:
        self.model, self.ids, self.config, self.kwargs = model, input_ids, config, dict(model_kwargs)
        self.repeat_count, self.is_contrastive = repeat_count, is_contrastive
        self.prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.shares_cross_attention = internals.get_attention_implementation(model.config) == _SHARED_CROSS_ATTENTION
        self.candidate_count = 1  # rows of `kwargs` for each row of the batch
        self.outputs: Any = None
        self.winners: Tensor | slice = slice(None)  # rows of `outputs`
        self.candidate_ids = input_ids
        self.previous_cache: Any = None  # the cache before the last candidates, kept if it will be returned
        self.recorded_names = [
            name
            for flag, names in (
                (config.output_hidden_states, [f"{self.prefix}hidden_states"]),
                (config.output_attentions, [f"{self.prefix}attentions"] + ["cross_attentions"] * bool(self.prefix)),
            )
            if flag and config.return_dict_in_generate
            for name in names
        ]
        self.returns_cache = returns_cache
        self._prefill_output: PrefillOutput | None = None
        embeddings = None if self.prefix else self.kwargs.get("inputs_embeds")
        self.prompt_width: int = (input_ids if embeddings is None else embeddings).shape[1]
        if is_contrastive:
            self.kwargs["output_hidden_states"] = True

    @property
    def cache(self) -> Any:
        return self.kwargs.get(internals.find_cache_name(self.kwargs) or "")

    def _update_from_outputs(self, outputs: Any) -> None:
        self.outputs = outputs
        self.kwargs = internals.update_model_kwargs(self.model, outputs, self.kwargs)
        if not self.kwargs.get("use_cache"):
            self.kwargs = {name: value for name, value in self.kwargs.items() if name not in internals.CACHE_NAMES}

    def _get_last_hidden_states(self) -> Tensor:
        layers = self.outputs.get(f"{self.prefix}hidden_states")
        if not layers or layers[-1].dim() != 3 or len(layers[-1]) != len(self.outputs.logits):
            raise ValueError(
                f"penalty_alpha needs one last hidden state for each token, which {type(self.model).__name__} "
                "doesn't return. Use sampling or greedy search with this model."
            )
        return layers[-1].to(self.ids.device)

    def _select_cache_rows(self, rows: Tensor, same_prompts: bool) -> None:
        """Cross-attention depends on the prompt alone, so its cache is reordered only if the prompts change."""
        cache = self.cache
        if isinstance(cache, EncoderDecoderCache) and (same_prompts or self.shares_cross_attention):
            cache = cache.self_attention_cache
        if cache is not None:
            cache.reorder_cache(rows)

    def _get_unrepeated_kwargs(self) -> dict[str, Any] | None:
        """`kwargs` for one row of each prompt, or None if an input's rows cannot be identified."""
        kwargs, cache = dict(self.kwargs), self.cache
        if cache is None or cache.get_seq_length() > 0:
            return None
        for name, value in kwargs.items():
            if name in _PER_ROW_INPUTS and value is not None and len(value) == len(self.ids) and value.dim() < 4:
                kwargs[name] = value[:: self.repeat_count]
            elif name == "encoder_outputs":
                kwargs[name] = _map_rows(value, lambda rows: rows[:: self.repeat_count])
            elif name not in internals.CACHE_NAMES and not isinstance(value, (bool, int, type(None))):
                return None
        positions = kwargs.get("position_ids")
        return kwargs if positions is None or positions.dim() == 2 else None

    def run_prefill(self, returns_states: bool) -> PrefillOutput:
        if self._prefill_output is not None:  # the shared cache could not continue from it
            return self._prefill_output
        mask, length = self.kwargs.get(f"{self.prefix}attention_mask"), self.prompt_width
        unrepeated = self._get_unrepeated_kwargs() if self.repeat_count > 1 else None
        if unrepeated is None:
            self._update_from_outputs(internals.run_prefill(self.model, self.ids, self.config, self.kwargs))
        else:
            self._update_from_outputs(
                internals.run_prefill(self.model, self.ids[:: self.repeat_count], self.config, unrepeated)
            )
            self.winners = build_repeated_indices(
                len(self.ids) // self.repeat_count, self.repeat_count, self.ids.device
            )
            self._select_cache_rows(self.winners, same_prompts=False)
        if self.kwargs.get("use_cache"):
            self.kwargs.pop("mm_encoder_outputs", None)  # read once, by the prompt
        mask = torch.ones(len(self.ids), length, dtype=torch.bool) if mask is None else mask.bool()
        states = None
        if returns_states:
            states = self._get_last_hidden_states()[self.winners, -length:]  # a soft prompt's states are not context
            states = states[mask.to(states.device)]
        self._prefill_output = PrefillOutput(self._get_logits(), states, mask.sum(1).tolist())
        return self._prefill_output

    def _get_logits(self) -> Tensor:
        return self.outputs.logits[:, -1].to(self.ids.device)[self.winners]

    def _expand_kwargs(self, k: int) -> None:
        encoder_outputs = self.kwargs.pop("encoder_outputs", None)
        self.kwargs = internals.expand_model_kwargs(self.model, k, self.ids, self.kwargs)
        if encoder_outputs is not None:
            self.kwargs["encoder_outputs"] = _map_rows(encoder_outputs, lambda rows: rows.repeat_interleave(k, 0))
        self.candidate_count = k

    def forward_candidates(self, token_ids: Tensor) -> Tensor:
        rows, k = token_ids.shape
        ids = self.ids
        if k > 1:
            if self.returns_cache:
                self.previous_cache = _copy_cache(self.cache)
            source_rows = build_repeated_indices(rows, k, ids.device)
            self._select_cache_rows(source_rows, same_prompts=self.candidate_count == k)
            if self.candidate_count != k:
                self._expand_kwargs(k)
            ids = ids[source_rows]
        self.candidate_ids = torch.cat([ids, token_ids.reshape(-1, 1)], 1)
        next_length = 1 if self.kwargs.get("use_cache") else None
        inputs = self.model.prepare_inputs_for_generation(
            self.candidate_ids, next_sequence_length=next_length, **self.kwargs
        )
        self._update_from_outputs(self.model(**inputs, return_dict=True))
        return self._get_last_hidden_states()[:, -1].unflatten(0, (rows, k)) if self.is_contrastive else token_ids

    def accept_winners(self, winners: Tensor | None) -> Tensor:
        self.winners = slice(None)
        if winners is not None:
            self.winners = winners + torch.arange(
                0, len(self.candidate_ids), self.candidate_count, device=winners.device
            )
            self._select_cache_rows(self.winners, same_prompts=True)
        self.ids = self.candidate_ids[self.winners]
        return self._get_logits()

    def reorder_rows(self, rows: Tensor) -> None:
        self._select_cache_rows(rows, same_prompts=True)
        self.ids = self.ids[rows]

    def export_cache(self) -> Any:
        cache = self.previous_cache if self.candidate_count > 1 else self.cache
        if isinstance(cache, EncoderDecoderCache) and cache.cross_attention_cache.get_seq_length():
            cached_row_count, rows = len(cache.cross_attention_cache.layers[0].keys), len(self.ids)
            if cached_row_count != rows:
                cache.cross_attention_cache.reorder_cache(
                    torch.arange(rows, device=self.ids.device) * cached_row_count // rows
                )
        return cache

    def get_layer_outputs(self) -> dict[str, Any]:
        def select_winners(layer: Tensor | None) -> Tensor | None:
            if layer is None or isinstance(self.winners, slice):
                return layer
            return layer[self.winners.to(layer.device)]

        outputs = {name: self.outputs.get(name) for name in self.recorded_names}
        return {name: layers and tuple(map(select_winners, layers)) for name, layers in outputs.items()}


def _map_rows(outputs: Any, transform: Any) -> Any:
    outputs = copy.copy(outputs)
    for name, value in list(outputs.items()):
        if isinstance(value, Tensor):
            outputs[name] = transform(value)
    return outputs


def _copy_cache(cache: Any) -> Any:
    """A copy that later steps do not modify. They never write to a cross-attention cache, which is shared."""
    cross_attention_cache = getattr(cache, "cross_attention_cache", None)
    return copy.deepcopy(cache, {id(cross_attention_cache): cross_attention_cache})
