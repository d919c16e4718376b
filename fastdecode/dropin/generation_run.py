"""One call's decoding, from the inputs that transformers prepared to the result that it would return."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from fastdecode import ops
from fastdecode.dropin import cache_conversion, captured_beam_search, checks, media_prefill, processors, route
from fastdecode.dropin.beam_search import SessionBeamSearch
from fastdecode.dropin.decode_loop import DecodeLoop, LoopOptions
from fastdecode.dropin.drafted_loop import DraftedLoop
from fastdecode.dropin.drafting_session import DeviceDraftingSession, create_drafting_session
from fastdecode.dropin.fallback.copied_cache import CopiedCacheAdapter, create_copied_cache_view
from fastdecode.dropin.fallback.recurrent import RecurrentAdapter
from fastdecode.dropin.fallback.session import FallbackSession
from fastdecode.dropin.fallback.unpadded import UnpaddedAdapter
from fastdecode.dropin.grammar import GrammarLogitsProcessor
from fastdecode.dropin.paged_session import PagedPrompts, PagedSession
from fastdecode.dropin.results import OutputRecorder
from fastdecode.dropin.runner_cache import get_runner_pool
from fastdecode.dropin.session import SamplingSchedule, Session
from fastdecode.dropin.speculation import SpeculationState
from fastdecode.dropin.strategy import ContrastiveSettings, warn_user
from fastdecode.models import families
from fastdecode.models.compat import transformers_internals as internals
from fastdecode.models.structure import ModelStructure
from fastdecode.runtime.runner_pool import ModelRunnerPool
from fastdecode.runtime.speculators import can_speculate
from fastdecode.sampling.metadata import SamplingParams
from fastdecode.speculative.config import SpeculationConfig


@dataclass(kw_only=True)
class GenerationPlan:
    """What is decided before transformers prepares the inputs."""

    path: str
    contrastive: ContrastiveSettings | None
    structure: ModelStructure | None  # on the shared cache
    runner_pool: ModelRunnerPool | None  # a `Decoder`'s
    speculation_config: SpeculationConfig | None
    speculation_state: SpeculationState
    needs_view: bool  # on the copied cache
    user_cache: Any
    has_user_processors: bool  # they may have side effects, so they must not run for a discarded step
    streamer: Any

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """The `custom_generate` function."""
        run = GenerationRun(self, model, input_ids, stopping_criteria, generation_config, model_kwargs)
        if (generation_config.num_beams or 1) > 1:
            return run.search_beams(logits_processor, stopping_criteria)
        return run.decode(list(logits_processor))


class GenerationRun:
    def __init__(
        self, plan: GenerationPlan, model: Any, input_ids: Tensor, criteria: Any, config: Any, kwargs: dict[str, Any]
    ) -> None:
        self._plan, self._model, self._input_ids, self._config = plan, model, input_ids, config
        self._stop_conditions = processors.split_criteria(criteria)
        self._encoder_outputs = kwargs["encoder_outputs"] if model.config.is_encoder_decoder else None
        self._mask = kwargs.get("attention_mask" if self._encoder_outputs is None else "decoder_attention_mask")
        embeddings = kwargs.get("inputs_embeds") if self._encoder_outputs is None else None
        self._inputs = input_ids if embeddings is None else embeddings
        padded_length = self._inputs.shape[1]
        self._lengths = [padded_length] * len(input_ids) if self._mask is None else self._mask.count_nonzero(1).tolist()
        self._repeat_count = max(config.num_beams or 1, config.num_return_sequences or 1)
        self._max_output_length, self._context_error = self._limit_output_length()
        # A cache holds no hidden states, so contrastive search prefills the whole prompt and then refills it.
        self._refills_cache = plan.contrastive is not None and plan.user_cache is not None
        if self._refills_cache:
            empty_cache = cache_conversion.create_empty_cache(plan.user_cache, model.config)
            kwargs = kwargs | {internals.CACHE_KEYWORD: empty_cache}
        self._model_kwargs = kwargs
        self._returns_cache = bool(config.return_dict_in_generate) or plan.user_cache is not None

    def search_beams(self, logits_processor: Any, criteria: Any) -> Any:
        config = self._config
        params = captured_beam_search.convert_beam_processors(
            config, list(logits_processor), self._stop_conditions, self._input_ids
        )
        session = self._create_session(SamplingSchedule(params or SamplingParams()))
        if (
            params
            and not self._returns_cache
            and isinstance(session, PagedSession)
            and (shape := captured_beam_search.get_beam_shape(session, config))
        ):
            sequences = captured_beam_search.search_beams(session, shape, config, self._context_error)
            session.close()
            return sequences
        search = SessionBeamSearch(self._model, session, self._max_output_length, self._context_error)
        output = search.run_search(self._input_ids, logits_processor, criteria, self._config, self._encoder_outputs)
        cache = self._close_session(session, session.accepted_count + 1)
        if self._config.return_dict_in_generate:
            output[internals.CACHE_KEYWORD] = cache
        return output

    def decode(self, logits_processors: list[Any]) -> Any:
        plan, stop, recorder = self._plan, self._stop_conditions, OutputRecorder(self._config)
        filters = None
        if self._config.do_sample and plan.contrastive is None:
            logits_processors, filters = processors.split_filters(logits_processors)
        grammar = next((item for item in logits_processors if isinstance(item, GrammarLogitsProcessor)), None)
        other_processors = [processor for processor in logits_processors if processor is not grammar]
        penalties = None if recorder.is_active else processors.convert_penalties(other_processors, self._input_ids)
        fields, prompts = penalties or ({}, [])
        schedule = self._build_schedule(SamplingParams(filters=filters, has_grammar=grammar is not None, **fields))
        has_host_callbacks = penalties is None or bool(stop.other_criteria)
        session = self._create_session(schedule._replace(penalized_prompts=prompts), has_host_callbacks)
        session.grammars = [] if grammar is None else grammar.start_rows(self._input_ids)
        processor_list = LogitsProcessorList(logits_processors)

        def process_logits(input_ids: Tensor, logits: Tensor) -> Tensor:
            raw_logits = logits.to(input_ids.device, torch.float32, copy=True)
            scores = recorded_scores = processor_list(input_ids, raw_logits)
            if filters is not None and recorder.records_scores:
                recorded_scores = ops.filter_logits(scores, **filters._asdict())
            recorder.record_step(raw_logits, recorded_scores, session.get_layer_outputs())
            return scores.to(logits.device)

        def find_finished_rows(input_ids: Tensor) -> Tensor:
            return stop.other_criteria(input_ids, recorder.scores)

        pad_token = internals.get_pad_token(self._config) if stop.pads_finished_rows else None
        has_side_effects = bool(stop.other_criteria) or plan.has_user_processors or recorder.is_active
        options = LoopOptions(
            max_output_length=self._max_output_length,
            eos_token_ids=stop.eos_token_ids,
            pad_token_id=None if pad_token is None else int(pad_token),
            process_logits=process_logits if penalties is None else None,
            find_finished_rows=find_finished_rows if stop.other_criteria else None,
            stream_tokens=None if plan.streamer is None else plan.streamer.put,
            overlap_host=session.is_asynchronous and not has_side_effects,
        )
        loop = (DraftedLoop if isinstance(session, DeviceDraftingSession) else DecodeLoop)(session, options)
        sequences = loop.generate_sequences()
        cache = self._close_session(session, sequences.shape[1] - self._input_ids.shape[1])
        if loop.has_unfinished_rows and self._context_error is not None:
            raise self._context_error
        if self._config.return_dict_in_generate:
            return recorder.build_output(sequences, cache, self._encoder_outputs)
        return sequences

    def _limit_output_length(self) -> tuple[int, Exception | None]:
        """The output length that fits in the model's context, and the error for a sequence that needs more."""
        stop, prompt_length = self._stop_conditions, max(self._lengths)
        requested_length = max(1, stop.max_length - self._input_ids.shape[1])
        if (limit := families.get_context_limit(self._model.config)) is None:
            return requested_length, None
        # Only contrastive search runs the model on its last token.
        available_length = limit - prompt_length + (self._plan.contrastive is None)
        if requested_length <= available_length:
            return requested_length, None
        error = checks.build_context_error(limit, prompt_length, requested_length, available_length)
        if available_length < 1 or not (stop.eos_token_ids or stop.other_criteria):
            raise error
        return available_length, error

    def _build_schedule(self, params: SamplingParams) -> SamplingSchedule:
        if (contrastive := self._plan.contrastive) is None:
            return SamplingSchedule(params)
        params = replace(params, penalty_alpha=contrastive.alpha)
        initial_params = replace(params, filters=processors.create_filters(contrastive.initial_sampling))
        params = replace(params, candidate_count=contrastive.k)
        return SamplingSchedule(params, initial_params, contrastive.sample_steps)

    def _create_session(self, schedule: SamplingSchedule, has_host_callbacks: bool = True) -> Session:
        plan, model, input_ids = self._plan, self._model, self._input_ids
        hidden_stats = None if plan.contrastive is None else plan.contrastive.hidden_stats
        pool = self._find_runner_pool() if plan.path == route.SHARED_CACHE else None
        adapter: Any = None
        prompts = PagedPrompts(self._inputs, self._lengths, self._repeat_count, self._max_output_length, None)
        if pool is not None and media_prefill.needs_media_prefill(model.config, self._model_kwargs):
            adapter = self._create_copied_cache_adapter()
            prompts = media_prefill.run_media_prefill(adapter, pool, prompts)
            pool = None if prompts.prefill is None else pool
        elif self._inputs is input_ids and (pool is not None or plan.path == route.RECURRENT):
            checks.check_token_ids(input_ids, model.config.get_text_config(decoder=True).vocab_size)
        config = plan.speculation_config
        if config not in (None, SpeculationConfig()) and (pool is None or not can_speculate(pool.model)):
            warn_user("This call decodes without drafts: its inputs or its vocabulary rule them out.")
        if pool is not None:
            if self._returns_cache:
                prompts = prompts._replace(cache=self._model_kwargs[internals.CACHE_KEYWORD])
            session = None
            if config is not None and can_speculate(pool.model):
                arguments = pool, input_ids, prompts, schedule, config, plan.speculation_state
                session = create_drafting_session(*arguments, has_host_callbacks)
            return session or PagedSession(pool, input_ids, prompts, schedule, hidden_stats)
        if plan.path == route.RECURRENT:
            adapter = RecurrentAdapter(model, input_ids, self._mask, self._repeat_count)
        elif adapter is None:
            adapter = self._create_copied_cache_adapter()
        return FallbackSession(adapter, input_ids, schedule, hidden_stats)

    def _find_runner_pool(self) -> ModelRunnerPool | None:
        """None if the prepared inputs rule out the shared cache."""
        padded_length, cache = self._inputs.shape[1], self._model_kwargs.get(internals.CACHE_KEYWORD)
        max_length = padded_length + self._max_output_length
        is_contrastive = self._plan.contrastive is not None
        if route.get_input_unsupported_reason(
            self._model.config, self._mask, padded_length, max_length, is_contrastive
        ):
            return None
        pool = self._plan.runner_pool or get_runner_pool(self._model, self._plan.structure)
        if self._returns_cache and not cache_conversion.can_export_cache(cache, pool.model.structure):
            return None
        if not cache_conversion.get_cached_length(cache):
            return pool
        has_new_tokens = cache_conversion.get_cached_length(cache) < padded_length and self._repeat_count == 1
        can_import = cache_conversion.can_import_cache(cache, pool.model, len(self._input_ids))
        return pool if has_new_tokens and can_import else None

    def _create_copied_cache_adapter(self) -> CopiedCacheAdapter | UnpaddedAdapter:
        model, kwargs, is_contrastive = self._model, self._model_kwargs, self._plan.contrastive is not None
        is_recomputed = not internals.has_standard_cache(model) or model.config.model_type in families.RECOMPUTED_TYPES
        if is_contrastive and is_recomputed:
            kwargs = {name: value for name, value in kwargs.items() if name not in internals.CACHE_NAMES}
            kwargs["use_cache"] = False
        view = create_copied_cache_view(model) if self._plan.needs_view else model

        def create_adapter(input_ids: Tensor, kwargs: dict[str, Any]) -> CopiedCacheAdapter:
            options = self._repeat_count, is_contrastive, self._returns_cache
            return CopiedCacheAdapter(view, input_ids, self._config, kwargs, *options)

        is_padded = min(self._lengths) < self._inputs.shape[1]
        if not (is_contrastive and is_padded and families.is_padding_sensitive(model)):
            return create_adapter(self._input_ids, kwargs)
        if self._refills_cache or self._config.output_hidden_states or self._config.output_attentions:
            raise ValueError(
                f"Contrastive search runs a padded batch on {type(model).__name__} in groups of equal length, so it "
                "cannot fill a cache or return hidden states or attentions. Pass prompts of one length."
            )
        return UnpaddedAdapter(create_adapter, self._input_ids, kwargs)

    def _close_session(self, session: Session, output_length: int) -> Any:
        """Returns the cache, if the call has one to return or to update."""
        cache = session.export_cache(output_length) if self._returns_cache else None
        session.close()
        if self._refills_cache and cache is not None:
            return cache_conversion.refill_cache(self._plan.user_cache, cache)
        return cache
