"""The request fields that constrain the output: OpenAI's, vLLM's and those of `DecodingParams`."""

from collections.abc import Iterator
from typing import Any, Literal

from llguidance.gbnf_to_lark import any_to_lark
from pydantic import Field
from pydantic_core import from_json

from fastdecode.config import ParameterValueError
from fastdecode.sampling.grammar import spec
from fastdecode.sampling.grammar.spec import Grammar
from fastdecode.serving.http.body import StrictModel

_ANY_OBJECT = {"type": "object"}


class NamedSchema(StrictModel):
    """The schema is always enforced, so `strict` changes nothing."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(default=_ANY_OBJECT, alias="schema")


def create_format_grammar(format_type: str, schema: NamedSchema | None, parameter: str) -> Iterator[Grammar]:
    if (format_type == "json_schema") != (schema is not None):
        message = f'{parameter} has the type "{format_type}", and must {"not " * (schema is not None)}have a schema.'
        raise ParameterValueError(message, parameter)
    if format_type != "text":
        yield spec.create_schema_grammar(_ANY_OBJECT if schema is None else schema.definition, parameter)


class _ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class _StructuredOutputs(StrictModel):
    """vLLM's field. Its schema may be a string, and its grammar may be GBNF."""

    json_schema: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    def iterate_grammars(self) -> Iterator[Grammar]:
        if (schema := self.json_schema) is not None:
            try:
                schema = from_json(schema) if isinstance(schema, str) else schema
            except ValueError as error:
                message = f"structured_outputs.json is not valid JSON: {error}."
                raise ParameterValueError(message, "structured_outputs") from None
            yield spec.create_schema_grammar(schema, "structured_outputs.json")
        if self.json_object:
            yield spec.create_schema_grammar(_ANY_OBJECT, "structured_outputs.json_object")
        if self.regex is not None:
            yield spec.create_regex_grammar(self.regex, "structured_outputs.regex")
        if self.choice is not None:
            yield spec.create_choice_grammar(self.choice, "structured_outputs.choice")
        if self.grammar is not None:
            text = spec.check_grammar_text("structured_outputs.grammar", self.grammar)
            try:
                text = any_to_lark(text)
            except Exception as error:  # the converter raises no narrower type
                message = f"structured_outputs.grammar is neither Lark with a start rule nor GBNF: {error!s:.200}"
                raise ParameterValueError(message, "structured_outputs") from None
            yield spec.create_lark_grammar(text, "structured_outputs.grammar")


class GrammarFields(StrictModel):
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    choices: list[str] | None = None

    def build_grammar(self) -> Grammar | None:
        return spec.get_only_grammar(list(self._iterate_grammars()))

    def _iterate_grammars(self) -> Iterator[Grammar]:
        if (response_format := self.response_format) is not None:
            yield from create_format_grammar(response_format.type, response_format.json_schema, "response_format")
        if self.structured_outputs is not None:
            yield from self.structured_outputs.iterate_grammars()
        if (grammar := spec.create_grammar(vars(self))) is not None:
            yield grammar
