"""transformers' response templates: where it keeps those of models that ship none, and their compiled form."""

from types import SimpleNamespace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

__all__ = ["REASONING_FIELDS", "ResponseParser", "find_response_template", "load_response_template"]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # the names that templates use for one field


def find_response_template(tokenizer: Any, model_type: str) -> dict[str, Any] | None:
    """The tokenizer's `response_template`, or the one that `transformers serve` uses for `model_type`."""
    from transformers.cli.serving.utils import get_response_template  # slow, and only chat needs it

    for name in (model_type, model_type.removesuffix("_text")):  # the text decoder of a multimodal model
        config = SimpleNamespace(model_type=name)
        config.config = config  # 5.17 takes the model, and 5.27 its config
        if (template := get_response_template(tokenizer, config)) is not None:
            return template
    return None
