"""The sampling filters, and the meaning of their out-of-range values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode_kernels.constants import MAX_TEMPERATURE, MIN_TEMPERATURE


class SamplingFilters(NamedTuple):
    """The parameters as a caller passes them: each a scalar or a [B] tensor."""

    temperature: float | Tensor = 1.0
    top_k: int | Tensor = 0
    top_p: float | Tensor = 1.0
    min_p: float | Tensor = 0.0
    typical_p: float | Tensor = 1.0
    epsilon_cutoff: float | Tensor = 0.0
    eta_cutoff: float | Tensor = 0.0
    top_n_sigma: float | Tensor = 0.0

    @property
    def has_truncation(self) -> bool:
        """Whether a row may use one of the last four filters, which have their own kernel."""
        return any(isinstance(value, Tensor) for value in self[4:]) or self[4:] != (1, 0, 0, 0)

    @property
    def is_all_greedy(self) -> bool:
        """Whether the scalar parameters alone make every row an argmax."""
        if not isinstance(self.temperature, Tensor) and self.temperature < MIN_TEMPERATURE:
            return True
        return not isinstance(self.top_k, Tensor) and self.top_k == 1

    def normalize_values(self, vocab_size: int) -> "SamplingFilters":
        """Equivalent filters with every value in range: top_k is 1 for an argmax, and `vocab_size` if disabled."""
        temperature = _clamp_value(self.temperature, 0.0, MAX_TEMPERATURE, nan=1.0)
        is_greedy = temperature < MIN_TEMPERATURE
        top_k = _select_value(self.top_k <= 0, vocab_size, _clamp_value(self.top_k, 0, vocab_size, nan=vocab_size))
        return SamplingFilters(
            _select_value(is_greedy, 1.0, temperature),
            _select_value(is_greedy, 1, top_k),
            _clamp_value(self.top_p, 0.0, 1.0, nan=1.0),
            _clamp_value(self.min_p, 0.0, 1.0, nan=0.0),
            _clamp_value(self.typical_p, 0.0, 1.0, nan=1.0),
            _clamp_value(self.epsilon_cutoff, 0.0, 1.0, nan=0.0),
            _clamp_value(self.eta_cutoff, 0.0, 1.0, nan=0.0),
            _clamp_value(self.top_n_sigma, 0.0, math.inf, nan=0.0),
        )


def _clamp_value[T: (int, float)](value: T | Tensor, minimum: T, maximum: T, nan: T) -> T | Tensor:
    if not isinstance(value, Tensor):
        return min(max(value, minimum), maximum)
    if isinstance(nan, int):
        return value.long().clamp(minimum, maximum)
    return value.float().nan_to_num(nan).clamp(minimum, maximum)


def _select_value[T: (int, float)](condition: bool | Tensor, if_true: T, if_false: T | Tensor) -> T | Tensor:
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false
