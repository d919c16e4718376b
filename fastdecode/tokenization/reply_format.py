"""How a model marks reasoning and tool calls in a reply, as its response template declares it."""

import json
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastdecode.models.compat.response_templates import (
    REASONING_FIELDS,
    ResponseParser,
    find_response_template,
    load_response_template,
)
from fastdecode.tokenization.grammar_vocabulary import get_marker_token_ids
from fastdecode.tokenization.text_stream import get_backend_tokenizer
from fastdecode.tokenization.tool_prompt import Markers

SENTINEL = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's internal use
_TAG_PATTERN = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
# For a model that has no response template, and whose chat template writes these tags.
_THINK_TEMPLATE = {
    "start_anchor": SENTINEL,
    "fields": {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}},
}


class ReplyStart(NamedTuple):
    """The part of the reply that the prompt already contains."""

    text: str = ""
    has_reasoning: bool = False
    is_in_reasoning: bool = False


def _find_markers(field: Any) -> Markers | None:
    """The delimiters of a compiled field. Of a regex, these are the tags that it starts and ends with."""
    if field is None or field.open_re is None or field.close_re is None:
        return None
    open_source, close_source = (pattern.pattern.replace("\\", "") for pattern in (field.open_re, field.close_re))
    starts = field.open_literals or [
        tag for tag in _TAG_PATTERN.findall(open_source) if field.open_re.match(tag, partial=True)
    ]
    ends = field.close_literals or [tag for tag in _TAG_PATTERN.findall(close_source) if close_source.endswith(tag)]
    return Markers(starts[0], ends[0]) if starts and ends else None


class ReplyFormat:
    """`template` is None for a model whose replies are plain text."""

    def __init__(self, tokenizer: Any, model_type: str) -> None:
        self._backend, self.marker_token_ids = get_backend_tokenizer(tokenizer), get_marker_token_ids(tokenizer)
        self.special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        chat_template, template = str(tokenizer.chat_template), None
        if tokenizer.chat_template is not None:
            template = find_response_template(tokenizer, model_type)
            template = template or (_THINK_TEMPLATE if "</think>" in chat_template else None)
        try:
            self._compiled = None if template is None else load_response_template(template)
        except ValueError as error:  # such as one written for a later transformers; plain replies do not need it
            warnings.warn(f"Replies are not parsed: transformers rejects the response_template. {error}", stacklevel=2)
            self._compiled = template = None
        self.template = template
        fields = {} if self._compiled is None else self._compiled.fields
        self.has_tool_calls, self.tool_markers = "tool_calls" in fields, _find_markers(fields.get("tool_calls"))
        markers = _find_markers(next((fields[name] for name in REASONING_FIELDS if name in fields), None))
        # Qwen2.5 has Qwen3's response template, and does not reason.
        is_used = markers and any(text in markers.end for text in self.marker_token_ids)
        self.reasoning_markers = markers if markers and (is_used or markers.end in chat_template) else None
        # In gpt-oss, the answer has a marker too, and the turn's anchor separates it from the reasoning.
        self.content_start = (getattr(fields.get("content"), "open_literals", None) or [""])[0]
        self.anchor = (getattr(self._compiled, "start_anchor_literals", None) or [""])[0]
        source = json.dumps(template, ensure_ascii=False).replace('\\"', '"').replace("\\", "")
        self.template_tokens = {id: text for text, id in self.marker_token_ids.items() if text in source}
        texts = sorted(self.marker_token_ids, key=len, reverse=True)
        self._token_pattern = re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")

    def split_marker(self, marker: str) -> list[str]:
        """The tokens of `marker_token_ids` in `marker`, and the texts between them."""
        return [piece for piece in self._token_pattern.split(marker) if piece]

    def find_reply_start(self, prompt_ids: Sequence[int]) -> ReplyStart:
        if self._compiled is None:
            return ReplyStart()
        text = self._backend.decode(prompt_ids, skip_special_tokens=False)
        if self._compiled.start_anchor_re.search(text):
            text = self._compiled.truncate_past_last_anchor(text)
        else:  # the turn's header then starts at the last special token that is no part of a reply
            header_ids = self.special_ids - self.template_tokens.keys()
            start = next((i for i in reversed(range(len(prompt_ids))) if prompt_ids[i] in header_ids), None)
            text = "" if start is None else self._backend.decode(prompt_ids[start:], skip_special_tokens=False)
        try:
            events = ResponseParser(self._compiled, prefix=text + SENTINEL).initial_events
        except Exception:  # a continued message has a malformed tool call; each content parser has its own type
            return ReplyStart()
        types = [event["type"] for event in events if event["field"] in REASONING_FIELDS]
        return ReplyStart(text, bool(types), bool(types) and types[-1] != "region_close")
