"""Offline generation: prompts in, and results in input order out."""

import contextlib
import os
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Literal

import torch
from transformers import AutoTokenizer

from fastdecode.engine.engine import Engine
from fastdecode.engine.progress import create_progress_bar
from fastdecode.engine.prompts import (
    ChatOptions,
    Params,
    Prompt,
    PromptRequest,
    RequestEncoder,
    list_params,
    list_prompts,
    list_tool_schemas,
)
from fastdecode.engine.results import OutputCollector, RequestOutput, create_result
from fastdecode.models.loading import load_pretrained
from fastdecode.models.weight_update import Weights
from fastdecode.tokenization.conversation import check_messages, is_conversation
from fastdecode.tokenization.prompt_encoder import Messages


def _resolve_model(model: Any, tokenizer: Any, dtype: Any, device: Any) -> tuple[Any, Any]:
    if isinstance(tokenizer, (str, os.PathLike)):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    if isinstance(model, (str, os.PathLike)):
        return load_pretrained(os.fspath(model), device, dtype, tokenizer)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a Hub id, a directory or a transformers model, got {type(model).__name__}.")
    for name, value in ("dtype", dtype), ("device", device):
        if value != "auto":
            raise ValueError(f"{name}={value!r} applies only to a model that LLM loads. Use model.to(...) instead.")
    if tokenizer is None and (checkpoint := getattr(model, "name_or_path", None)):
        try:
            tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        except (OSError, ValueError) as error:
            raise ValueError(f"Cannot load a tokenizer from {checkpoint!r}. Pass tokenizer to LLM.") from error
    return model, tokenizer


class LLM:
    """Generates from many prompts at once, on an `Engine(model, **engine_options)`. For one thread at a time.

    `model` is a Hub id or a directory, which is loaded with `dtype` on `device`, or a transformers model.
    `tokenizer` defaults to that of the model's checkpoint.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        dtype: str | torch.dtype = "auto",
        *,
        device: str | torch.device = "auto",
        **engine_options: Any,
    ) -> None:
        model, self.tokenizer = _resolve_model(model, tokenizer, dtype, device)
        # For a checkpoint without tokenizer files, transformers may return a tokenizer with only its special tokens.
        if self.tokenizer is not None and len(self.tokenizer) <= len(self.tokenizer.added_tokens_decoder):
            raise ValueError(f"The tokenizer of {self.tokenizer.name_or_path!r} is empty. Pass tokenizer to LLM.")
        if isinstance(assistant_name := engine_options.get("assistant_model"), (str, os.PathLike)):
            arguments = os.fspath(assistant_name), model.device, model.dtype, self.tokenizer
            engine_options["assistant_model"] = load_pretrained(*arguments)[0]
        self.engine = engine = Engine(model, tokenizer=self.tokenizer, **engine_options)
        self._encoder = RequestEncoder(self.tokenizer, engine.model_type, engine.max_length)
        self._collectors: dict[int, OutputCollector] = {}  # by request id, for all open iterators

    def generate(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None, *, progress_bar: bool | None = None
    ) -> list[RequestOutput]:
        """Returns a result for each of `prompts`: strings, lists of token ids, or lists of chat messages.

        `params` is one `DecodingParams`, or one per prompt. A prompt that fails has an `error`, and raises nothing.
        By default, the progress bar is shown on a terminal or in a notebook.
        """
        prompt_list = list_prompts(prompts)
        requests = [*map(PromptRequest, prompt_list, list_params(params, len(prompt_list)))]
        return self._collect_results(requests, progress_bar)

    def chat(
        self,
        conversations: Messages | Iterable[Messages],
        params: Params = None,
        tools: list[Any] | None = None,
        *,
        tool_choice: Literal["auto", "required"] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress_bar: bool | None = None,
    ) -> list[RequestOutput]:
        """`generate` for conversations, with `tools` and `chat_template_kwargs` for the chat template.

        With `tool_choice="required"`, a grammar makes each reply a valid call of one or more of `tools`.
        """
        self._encoder.get_prompt_encoder().check_chat_template()
        if tool_choice not in ("auto", "required") or (tool_choice == "required" and not tools):
            raise ValueError(f'tool_choice must be "auto", or "required" together with tools, got {tool_choice!r:.60}.')
        options = ChatOptions(list_tool_schemas(tools), tool_choice == "required", chat_template_kwargs)
        prompts = list_prompts(conversations)
        if prompts and not any(map(is_conversation, prompts)):
            check_messages(prompts[0])
        requests = [
            PromptRequest(*pair, options) for pair in zip(prompts, list_params(params, len(prompts)), strict=True)
        ]
        return self._collect_results(requests, progress_bar)

    def update_weights(self, weights: Weights) -> None:
        """As `Engine.update_weights`."""
        self.engine.update_weights(weights)

    def iterate_results(self, requests: Iterable[PromptRequest]) -> Generator[RequestOutput, None, None]:
        """Yields each result once it and all earlier ones have finished.

        `requests` is consumed as rows become free. Closing the iterator aborts the requests that it has started.
        """
        remaining = iter(requests)
        pending: deque[RequestOutput] = deque()
        try:
            while True:
                while len(self._collectors) < self.engine.max_batch or not pending:
                    if (request := next(remaining, None)) is None:
                        break
                    pending.append(self._submit_request(request))
                if not pending:
                    return
                if not pending[0].is_finished:
                    self._run_step()
                while pending and pending[0].is_finished:
                    yield pending.popleft()
        finally:
            result_ids = set(map(id, pending))
            for request_id, collector in list(self._collectors.items()):
                if id(collector.result) in result_ids:
                    del self._collectors[request_id]
                    self.engine.abort(request_id)

    def _collect_results(self, requests: list[PromptRequest], progress_bar: bool | None) -> list[RequestOutput]:
        results = []
        with create_progress_bar(progress_bar) as progress, contextlib.closing(self.iterate_results(requests)) as items:
            task = progress.add_task("Generating", total=len(requests))
            for result in items:
                results.append(result)
                progress.advance(task)
        if failed := [index for index, result in enumerate(results) if result.error is not None]:
            message = f"{len(failed)} of {len(results)} prompts failed. Prompt {failed[0]}: {results[failed[0]].error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return results

    def _submit_request(self, request: PromptRequest) -> RequestOutput:
        try:
            prompt = self._encoder.encode_request(request)
            # The collectors match the stop strings, so that the text is decoded only once.
            request_ids = self.engine.add_group(prompt.token_ids, prompt.params.replace_unchecked(stop=()))
        except (ValueError, TypeError) as error:
            return create_result(request.prompt, request.params, str(error))
        result = create_result(request.prompt, request.params)
        result.prompt_token_ids = prompt.token_ids
        for request_id, output in zip(request_ids, result.outputs, strict=True):
            collector = OutputCollector(result, output, prompt, self._encoder.token_decoder, request.on_text)
            self._collectors[request_id] = collector
        return result

    def _run_step(self) -> None:
        if not self.engine.has_work:
            raise RuntimeError("A request ended without its last update: another caller stepped or aborted the engine.")
        for update in self.engine.step():
            if (collector := self._collectors.get(update.request_id)) is not None:
                collector.apply_update(update)
                if collector.output.finish_reason is not None:
                    del self._collectors[update.request_id]
                    if update.finish_reason is None:
                        self.engine.abort(update.request_id)
