"""Encodes control tokens in user-supplied chat text as plain text.

transformers' `sanitize_control_tokens` is absent from some supported versions, and deletes its private-use marker
characters from the message text.
"""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Tokenizer


def _create_nonce() -> str:
    """Digits only, so that template filters such as `tojson` and `upper` leave it unchanged."""
    return f"{secrets.randbelow(10**30):030}"


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, function): _map_strings(item, function) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_map_strings(item, function) for item in value]
    return value


class ControlTokenEscaper:
    """Control tokens are the special tokens, and the other added tokens that the chat template writes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        templates, declared = tokenizer.chat_template, getattr(tokenizer, "chat_control_tokens", None) or ()
        template = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._token_ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or token.content in declared or (token.content in template and token.content.strip())
        }
        self._control_ids = set(self._token_ids.values()) - {tokenizer.unk_token_id}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._token_ids, key=len, reverse=True))) or "(?!)")
        nonce = _create_nonce()
        self._aliases = {content: f"<{nonce}:{token_id}>" for content, token_id in self._token_ids.items()}

    def encode_chat(self, render: Callable[[Any], str], inputs: Any, text: str) -> list[int]:
        """Encodes `text`, which is `render(inputs)`. Only the template's own control tokens get their token ids."""
        nonce = _create_nonce()

        def mark_tokens(string: str) -> str:
            # The token itself stays, because templates search for it: `content.split("</think>")`.
            return self._pattern.sub(lambda match: f"{nonce}{self._token_ids[match[0]]}:{match[0]}", string)

        def replace_token(match: re.Match[str]) -> str:
            marked_id, token = match["marked_id"], match["marked"] or match["unmarked"]
            if token is None:  # the template separated a marker from its token
                return ""
            return token if marked_id == str(self._token_ids[token]) else self._aliases[token]

        marked_inputs = _map_strings(inputs, mark_tokens)
        if marked_inputs == inputs:
            token_ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            expected_ids = [self._token_ids[token] for token in self._pattern.findall(text)]
            # These differ if the normalizer turns other text into a control token, as NFKC does for full-width forms.
            if [token_id for token_id in token_ids if token_id in self._control_ids] == expected_ids:
                return token_ids
        tokens = self._pattern.pattern
        pattern = f"{nonce}(?P<marked_id>[0-9]+):(?P<marked>{tokens})?|(?P<unmarked>{tokens})"
        return self._encode_aliased_text(re.sub(pattern, replace_token, render(marked_inputs)))

    def _encode_aliased_text(self, text: str) -> list[int]:
        backend, original_ids = self._aliased_tokenizer
        token_ids = []
        for token_id in backend.encode(text, add_special_tokens=False).ids:
            if token_id in original_ids:
                token_ids.append(original_ids[token_id])
            elif token_id in self._control_ids:  # a Unigram vocabulary matches "</s>" in plain text too
                characters = backend.id_to_token(token_id)
                token_ids += [token.id for character in characters for token in backend.model.tokenize(character)]
            else:
                token_ids.append(token_id)
        return token_ids

    @functools.cached_property
    def _aliased_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """A copy that matches each control token by its alias only, and the original id of each of its added tokens."""
        config = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in config["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
        backend: Any = Tokenizer.from_str(json.dumps(config))
        return backend, {backend.token_to_id(token["content"]): token["id"] for token in config["added_tokens"]}
