"""The last hidden states of the context, against which contrastive search measures its candidates."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.cache.memory import allocate_zeros, grow_tensor
from fastdecode.cache.spec import BLOCK_SIZE
from fastdecode.ops.step import compute_inverse_norms, select_and_append


class HiddenStats(NamedTuple):
    """The mean and standard deviation [H] of a model's last hidden states, as `fastdecode.calibrate` measures them."""

    mean: Tensor
    std: Tensor


def get_hidden_state_dtype(model_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" or model_dtype == torch.float64 else model_dtype


class HiddenStateCache:
    """One state and its inverse norm for each slot of group 0. With `HiddenStats`, states are stored standardized."""

    def __init__(self, block_count: int, hidden_size: int, model_dtype: torch.dtype, device: torch.device) -> None:
        dtype = get_hidden_state_dtype(model_dtype, device)
        self.states = allocate_zeros((block_count * BLOCK_SIZE, hidden_size), dtype, device)
        self.inverse_norms = allocate_zeros((block_count * BLOCK_SIZE,), torch.float32, device)
        self.is_standardized = False
        # Updated in place, because CUDA graphs hold their addresses.
        self._mean, self._inverse_std = (torch.zeros(hidden_size, dtype=torch.float32, device=device) for _ in range(2))

    def set_stats(self, stats: HiddenStats | None) -> None:
        self.is_standardized = stats is not None
        if stats is not None:
            mean, std = _check_stats(stats, len(self._mean))
            self._mean.copy_(mean)
            self._inverse_std.copy_(std).reciprocal_()

    def grow_to(self, block_count: int) -> None:
        if block_count * BLOCK_SIZE > len(self.states):
            self.states = grow_tensor(self.states, 0, block_count * BLOCK_SIZE)
            self.inverse_norms = grow_tensor(self.inverse_norms, 0, block_count * BLOCK_SIZE)

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in (self.states, self.inverse_norms):
            blocks = tensor.unflatten(0, (-1, BLOCK_SIZE))
            blocks[targets] = blocks[sources]

    def write_states(self, slots: Tensor, states: Tensor) -> None:
        """Stores `states` [N, H] at `slots` [N]."""
        if self.is_standardized:
            states = (states.float() - self._mean) * self._inverse_std
        states = states.to(self.states.dtype)
        self.states.index_copy_(0, slots, states)
        self.inverse_norms.index_copy_(0, slots, compute_inverse_norms(states))

    def select_and_append(
        self, probs: Tensor, candidates: Tensor, block_tables: Tensor, lengths: Tensor, alpha: Tensor
    ) -> Tensor:
        """The winner [B] among `candidates` [B, K, H], whose state is appended. A row of length -1 is skipped."""
        if candidates.dtype == torch.float64:
            candidates = candidates.float()
        scaling = (self._mean, self._inverse_std) if self.is_standardized else ()
        return select_and_append(
            probs, candidates, self.states, self.inverse_norms, block_tables, lengths, alpha, *scaling
        )


def _check_stats(stats: HiddenStats, hidden_size: int) -> tuple[Tensor, Tensor]:
    if not isinstance(stats, HiddenStats):
        raise TypeError(f"hidden_stats must be what fastdecode.calibrate returns, got {type(stats).__name__}.")
    mean, std = (part.detach().float() for part in stats)
    if mean.shape != (hidden_size,) or std.shape != (hidden_size,):
        raise ValueError(
            f"hidden_stats must have shape [{hidden_size}] like this model's hidden states, got {list(mean.shape)} and "
            f"{list(std.shape)}. Calibrate on this model."
        )
    if not (mean.isfinite().all() and (std.isfinite() & (std > 0)).all()):
        raise ValueError(f"hidden_stats must be finite, with a positive std, got a minimum std of {std.min():g}.")
    return mean, std
