"""Validates a JSON Schema, a regex, a Lark grammar or a list of choices, and converts it to llguidance's format."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from fastdecode.config import ParameterTypeError, ParameterValueError

GRAMMAR_PARAMETERS = ("json_schema", "regex", "grammar", "choices")
MAX_GRAMMAR_BYTES = 128 * 2**10
MAX_SCHEMA_DEPTH = 64  # levels of JSON objects and arrays

# The whitespace of `json.dumps`. It is fixed so that it is bounded, and so that the grammar forces more tokens.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT_OPTIONS = {"lenient": True, "coerce_one_of": True}
# llguidance's date formats allow the year 0, and February 29 in any year.
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE_PATTERN = f"^({_YEAR}-(1|0[^2]|02-([01]|2[0-8]))|([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


class Grammar(NamedTuple):
    parameter: str  # the argument that errors name
    definitions: tuple[dict[str, Any], ...]  # llguidance's grammars: the root, then those that it refers to by name

    def serialize_source(self) -> str:
        return json.dumps({"grammars": self.definitions}, ensure_ascii=False)


def quote_literal(text: str) -> str:
    """`text` as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def check_grammar_text(parameter: str, text: Any) -> str:
    if not isinstance(text, str):
        raise ParameterTypeError(f"{parameter} must be a string, got {text!r:.80}.", parameter)
    try:
        byte_count = len(text.encode())
    except UnicodeEncodeError as error:
        message = f"{parameter} is not valid UTF-8: it contains the surrogate {text[error.start]!a}."
        raise ParameterValueError(message, parameter) from None
    if byte_count > MAX_GRAMMAR_BYTES:
        message = f"{parameter} is too large: it has {byte_count} bytes, and the limit is {MAX_GRAMMAR_BYTES}."
        raise ParameterValueError(message, parameter)
    return text


def _check_depth(parameter: str, schema: Any) -> None:
    containers = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        items = (item for node in containers for item in (node.values() if isinstance(node, dict) else node))
        containers = [item for item in items if isinstance(item, (dict, list))]
    if containers:
        raise ParameterValueError(f"{parameter} is nested deeper than {MAX_SCHEMA_DEPTH} levels.", parameter)


def _restrict_dates(schema: Any) -> None:
    if isinstance(schema, list):
        for item in schema:
            _restrict_dates(item)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword not in ("const", "enum"):
                is_map = keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict)
                _restrict_dates(list(value.values()) if is_map else value)
        if schema.get("format") in ("date", "date-time") and isinstance(parts := schema.setdefault("allOf", []), list):
            parts.append({"pattern": _DATE_PATTERN})


def create_schema_grammar(schema: Any, parameter: str = "json_schema", is_strict: bool = True) -> Grammar:
    """Without `is_strict`, keywords that cannot be enforced are skipped."""
    if not isinstance(schema, dict):
        remedy = " For a pydantic model, pass Model.model_json_schema()." * hasattr(schema, "model_json_schema")
        raise ParameterTypeError(f"{parameter} must be a JSON Schema as a dict, got {schema!r:.80}.{remedy}", parameter)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise ParameterValueError(f"{parameter} is not valid JSON: {error}.", parameter) from None
    schema = json.loads(check_grammar_text(parameter, text))  # a copy: the caller may modify its own
    _check_depth(parameter, schema)
    if "x-guidance" in schema:
        raise ParameterValueError(f'{parameter} has the unsupported keyword "x-guidance". Remove it.', parameter)
    _restrict_dates(schema)
    options = _JSON_OPTIONS if is_strict else _JSON_OPTIONS | _LENIENT_OPTIONS
    return Grammar(parameter, ({"json_schema": schema | {"x-guidance": options}},))


def create_regex_grammar(pattern: Any, parameter: str = "regex") -> Grammar:
    # `\d` is [0-9]: with Unicode's digits, a model could write a date in any script.
    return Grammar(
        parameter, ({"lark_grammar": f"start: /{regex_to_lark(check_grammar_text(parameter, pattern), 'd')}/"},)
    )


def create_lark_grammar(text: Any, parameter: str = "grammar") -> Grammar:
    return Grammar(parameter, ({"lark_grammar": check_grammar_text(parameter, text)},))


def create_choice_grammar(choices: Any, parameter: str = "choices") -> Grammar:
    if isinstance(choices, str) or not isinstance(choices, Sequence) or not all(isinstance(c, str) for c in choices):
        raise ParameterTypeError(f"{parameter} must be a list of strings, got {choices!r:.80}.", parameter)
    if not choices:
        raise ParameterValueError(f"{parameter} is empty. Pass at least one string.", parameter)
    return create_lark_grammar(f"start: CHOICE\nCHOICE: {' | '.join(map(quote_literal, choices))}", parameter)


def get_only_grammar(grammars: Sequence[Grammar]) -> Grammar | None:
    if len(grammars) > 1:
        names = [grammar.parameter for grammar in grammars]
        raise ParameterValueError(f"{' and '.join(names)} each constrain the output. Pass only one.", names[1])
    return grammars[0] if grammars else None


def create_grammar(values: Mapping[str, Any]) -> Grammar | None:
    """The grammar of the one parameter of `GRAMMAR_PARAMETERS` that is not None in `values`, if there is one."""
    functions: tuple[Callable[[Any], Grammar], ...] = (
        create_schema_grammar,
        create_regex_grammar,
        create_lark_grammar,
        create_choice_grammar,
    )
    pairs = zip(functions, map(values.get, GRAMMAR_PARAMETERS), strict=True)
    return get_only_grammar(
        [value if isinstance(value, Grammar) else create(value) for create, value in pairs if value is not None]
    )


def combine_grammars(lark: str, parts: Mapping[str, Grammar], parameter: str) -> Grammar:
    """A Lark grammar that refers to each of `parts` as `@name`."""
    definitions = [{"name": name} | definition for name, part in parts.items() for definition in part.definitions]
    return Grammar(parameter, ({"lark_grammar": lark}, *definitions))


def check_eos_token_ids(grammar: Grammar, eos_token_ids: Sequence[int]) -> None:
    if not eos_token_ids:
        message = f"{grammar.parameter} needs an EOS token to end the output, and none is set. Pass eos_token_id."
        raise ParameterValueError(message, grammar.parameter)
