"""The valid range of every decoding parameter, and the checks that enforce it. Importing this does not import torch."""

import math
import numbers
from typing import Any, NamedTuple

MAX_CANDIDATES = 1024  # the largest top_k of contrastive search
MAX_LOGPROBS = 20
MAX_SEQUENCE_BREAKERS = 32
_FLOAT32_MAX = 3.4e38


class ParameterError(Exception):
    """An invalid argument. `parameter` is its name, which the server returns as the error's `param`."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class ParameterTypeError(ParameterError, TypeError):
    """An argument of the wrong type."""


class ParameterValueError(ParameterError, ValueError):
    """An argument outside its range."""


class ParameterRange(NamedTuple):
    """The type and the bounds of a numeric parameter. NaN is outside every range."""

    value_type: type[int] | type[float]
    minimum: float = -math.inf
    maximum: float = math.inf
    remedy: str = ""
    neutral_value: float | None = None  # the value at which the parameter has no effect
    excludes_minimum: bool = False

    def format_bounds(self) -> str:
        if self.maximum == math.inf:
            return f"at least {self.minimum}"
        if self.maximum == _FLOAT32_MAX:
            return f"finite and at least {self.minimum}"
        return f"in {'(' if self.excludes_minimum else '['}{self.minimum}, {self.maximum}]"


PARAMETER_RANGES = {
    "temperature": ParameterRange(float, 0, _FLOAT32_MAX, "For the most likely token, pass 0.", 1.0),
    "top_k": ParameterRange(int, 0, math.inf, "To disable it, pass 0.", 0),
    "top_p": ParameterRange(float, 0, 1, "To disable it, pass 1.", 1.0, excludes_minimum=True),
    "min_p": ParameterRange(float, 0, 1, "To disable it, pass 0.", 0.0),
    "typical_p": ParameterRange(float, 0, 1, "To disable it, pass 1.", 1.0, excludes_minimum=True),
    "epsilon_cutoff": ParameterRange(float, 0, 1, "To disable it, pass 0.", 0.0),
    "eta_cutoff": ParameterRange(float, 0, 1, "To disable it, pass 0.", 0.0),
    "top_n_sigma": ParameterRange(float, 0, _FLOAT32_MAX, "To disable it, pass 0.", 0.0),
    "alpha": ParameterRange(float, 0, _FLOAT32_MAX, "The usual value is 0.6.", 0.0),
    "penalty_alpha": ParameterRange(float, 0, _FLOAT32_MAX, "The usual value is 0.6.", 0.0),
    "repetition_penalty": ParameterRange(float, 0.001, 1000, "To disable it, pass 1.", 1.0),
    "presence_penalty": ParameterRange(float, -2, 2, "To disable it, pass 0.", 0.0),
    "frequency_penalty": ParameterRange(float, -2, 2, "To disable it, pass 0.", 0.0),
    "logit_bias": ParameterRange(float, -100, 100, "To disable it, pass 0.", 0.0),
    "no_repeat_ngram_size": ParameterRange(int, 0, 2**31 - 1, "To disable it, pass 0.", 0),
    "dry_multiplier": ParameterRange(float, 0, _FLOAT32_MAX, "The usual value is 0.8.", 0.0),
    "dry_base": ParameterRange(float, 1, _FLOAT32_MAX, "The usual value is 1.75."),
    "dry_allowed_length": ParameterRange(int, 1, 2**31 - 1, "The usual value is 2."),
    "seed": ParameterRange(int),
    "sample_steps": ParameterRange(int, 0, math.inf, "To disable it, pass 0.", 0),
    "max_new_tokens": ParameterRange(int, 0),
    "min_new_tokens": ParameterRange(int, 0),
    "logprobs": ParameterRange(int, 0, MAX_LOGPROBS),
    "prompt_logprobs": ParameterRange(int, 0, MAX_LOGPROBS),
    "n": ParameterRange(int, 1),
}


def _check_range(parameter: str, label: str, value: Any, bounds: ParameterRange) -> Any:
    is_integer = bounds.value_type is int
    # The built-in types come first because torch.compile's symbolic numbers match only those.
    accepted_types = (int, numbers.Integral) if is_integer else (float, int, numbers.Real)
    if isinstance(value, bool) or not isinstance(value, accepted_types):
        raise ParameterTypeError(
            f"{label} must be {'an integer' if is_integer else 'a number'}, got {value!r:.80}.", parameter
        )
    number: Any = value
    if not isinstance(number, int):  # an int may be too large for float(), so it is compared as it is
        number = bounds.value_type(number)
    if not bounds.minimum <= number <= bounds.maximum or (bounds.excludes_minimum and number == bounds.minimum):
        is_percentage = not is_integer and bounds.maximum == 1 and 1 < number <= 100
        remedy = f"For {number:g}%, pass {number / 100:g}." if is_percentage else bounds.remedy
        message = f"{label} must be {bounds.format_bounds()}, got {value}. {remedy}"
        raise ParameterValueError(message.rstrip(), parameter)
    return bounds.value_type(number)


def check_parameter(name: str, value: Any, label: str | None = None) -> Any:
    """Returns `value` as an int or a float, or raises a `ParameterError` if it is outside `PARAMETER_RANGES[name]`.

    `label` is the caller's spelling of the argument, such as `--top-p`, `max_tokens` or `logit_bias[7]`. It replaces
    `name` in the message and, without its subscript, in the error's `parameter`.
    """
    label = label or name
    return _check_range(label.partition("[")[0], label, value, PARAMETER_RANGES[name])


def check_integer(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> int:
    """`check_parameter` for an integer whose bounds depend on the model or on another argument."""
    return _check_range(name, name, value, ParameterRange(int, minimum, maximum))


def check_contrastive_parameters(penalty_alpha: Any, top_k: Any, vocab_size: int | None = None) -> None:
    """Checks the two parameters of contrastive search. A `top_k` above `vocab_size` means the whole vocabulary."""
    if not check_parameter("penalty_alpha", penalty_alpha) or top_k is None:
        return
    if not 0 <= min(check_integer("top_k", top_k), vocab_size or math.inf) <= MAX_CANDIDATES:
        raise ParameterValueError(
            f"top_k must be in [0, {MAX_CANDIDATES}] for contrastive search, got {top_k}. The usual value is 4.",
            "top_k",
        )
