"""The conversation of `fastdecode chat`: replies go to stdout, and timings to stderr. Imports torch."""

import contextlib
import sys
import time

from fastdecode.cli import anisotropy, loading, methods
from fastdecode.cli.speculation import SpeculationFlags
from fastdecode.cli.terminal import print_diagnostic, write_text
from fastdecode.engine.defaults import get_sampling_defaults
from fastdecode.engine.llm import LLM
from fastdecode.engine.params import DecodingParams
from fastdecode.engine.prompts import PromptRequest
from fastdecode.serving.offline import offset_seed
from fastdecode.tokenization.conversation import build_conversation
from fastdecode.tokenization.prompt_encoder import Messages, PromptEncoder


class ChatSession:
    """Each turn submits the whole conversation, and the engine's prefix cache supplies the earlier turns."""

    def __init__(self, llm: LLM, params: DecodingParams, system: str | None) -> None:
        self.messages: Messages = []
        self._llm, self._params, self._system = llm, params, system
        self._encoder, self._reply_count = PromptEncoder(llm.tokenizer), 0

    def print_reply(self, content: str) -> None:
        """Raises a `ValueError`, and leaves the conversation unchanged, if no reply can be generated."""
        user_message = {"role": "user", "content": content}
        conversation = build_conversation([*self.messages, user_message], self._system)
        params = offset_seed(self._params, self._reply_count)
        params = params.replace_unchecked(max_new_tokens=self._fit_output_length(conversation))
        self._reply_count += 1
        texts, start = [], time.perf_counter()

        def print_text(text: str) -> None:
            texts.append(text)
            write_text(text, sys.stdout)

        results = self._llm.iterate_results([PromptRequest(conversation, params, on_text=print_text)])
        try:
            with contextlib.closing(results):
                result = next(results)
        except KeyboardInterrupt:
            self.messages += [user_message, {"role": "assistant", "content": "".join(texts)}]
            raise
        finally:
            write_text("\n", sys.stdout)
        if result.error is not None:
            raise ValueError(result.error)
        [output], seconds = result.outputs, time.perf_counter() - start
        self.messages += [user_message, {"role": "assistant", "content": output.text}]
        token_count, cut_off = (
            len(output.token_ids),
            ", cut off at the length limit" * (output.finish_reason == "length"),
        )
        print_diagnostic(
            f"{token_count} tokens in {seconds:.2f} s: {token_count / seconds:.1f} tokens/s "
            f"({result.cached_token_count} of {len(result.prompt_token_ids)} prompt tokens cached{cut_off})"
        )

    def _fit_output_length(self, conversation: Messages) -> int:
        max_length = self._llm.engine.get_max_length(self._params)
        if (prompt_length := len(self._encoder.encode(conversation, max_length))) >= max_length:
            raise ValueError(
                f"With this message the conversation has {prompt_length} tokens, and the context limit is "
                f"{max_length}. Shorten it, or start over with /clear."
            )
        return min(self._params.max_new_tokens, max_length - prompt_length)


def create_session(
    name: str,
    device: str,
    dtype: str,
    system: str | None,
    standardize: bool,
    settings: methods.Settings,
    speculation: SpeculationFlags,
) -> ChatSession:
    DecodingParams(**settings)  # validates the flags before the model is loaded
    model, tokenizer = loading.load_model(name, device, dtype)
    PromptEncoder(tokenizer).check_chat_template()
    params = DecodingParams(
        **get_sampling_defaults(model.generation_config, settings.get("do_sample", False)) | settings
    )
    stats = anisotropy.resolve_hidden_stats(model, tokenizer, standardize) if methods.is_contrastive(settings) else None
    llm = LLM(model, tokenizer, hidden_stats=stats, max_batch=1, **speculation.load_options(device, dtype))
    return ChatSession(llm, params, system)
