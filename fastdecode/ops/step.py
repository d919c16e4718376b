"""The operators of the decode step. Arguments are not validated; FASTDECODE_BACKEND selects the backend."""

from torch import Tensor

from fastdecode.ops import operators
from fastdecode.ops.device_penalty import compute_inverse_norms
from fastdecode.ops.noise import generate_sampling_noise

__all__ = [
    "apply_penalties",
    "compute_inverse_norms",
    "compute_logprobs",
    "generate_sampling_noise",
    "sample_tokens",
    "select_and_append",
    "select_top_candidates",
]


def sample_tokens(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    typical_p: float | Tensor = 1.0,
    epsilon_cutoff: float | Tensor = 0.0,
    eta_cutoff: float | Tensor = 0.0,
    top_n_sigma: float | Tensor = 0.0,
    token_bitmask: Tensor | None = None,
    noise: Tensor | None = None,
    seeds: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Tokens [B] int64, and is_invalid [B] bool: the row contains NaN or +inf or is all -inf, and its token is 0.

    Takes `noise` from `generate_sampling_noise`, or int64 `seeds` and `offsets`. `temperature=0.0` needs neither.
    A token whose bit in `token_bitmask` [B, ceil(V / 32)] int32 is clear counts as a logit of -inf.
    """
    filters = operators.flatten_parameters(
        temperature, top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, top_n_sigma
    )
    return operators.sample_tokens(logits, token_bitmask, noise, seeds, offsets, "auto", *filters)


def select_top_candidates(logits: Tensor, k: int, token_bitmask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Probabilities [B, K] float32 and tokens [B, K] int64, by descending logit and ascending id, and is_invalid [B].

    A masked (-inf) token has probability -1, as has every candidate of an invalid row. 1 <= k <= min(V, 1024).
    `token_bitmask` is as for `sample_tokens`: the probabilities are those of the masked logits.
    """
    return operators.select_top_candidates(logits, k, token_bitmask)


def compute_logprobs(logits: Tensor, token_ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
    """`ops.compute_logprobs` for int64 `token_ids` [B, K]."""
    return operators.compute_logprobs(logits, token_ids, top_n, "auto")


def apply_penalties(
    logits: Tensor,
    row_indices: Tensor,
    token_counts: Tensor | None,
    logit_bias: Tensor | None,
    repetition_penalty: Tensor,
    presence_penalty: Tensor,
    frequency_penalty: Tensor,
) -> Tensor:
    """A new [B, V] float32 tensor: the bias, then the repetition penalty, then the frequency and presence penalties.

    Row b uses row `row_indices[b]` (int64) of `token_counts` [R, V] int32 and `logit_bias` [R, V] float32, and element
    b of each penalty [B]. A row with a negative index is only converted to float32. A token's count is
    `2 * (occurrences in the output) + (1 if it is in the prompt)`: the repetition penalty covers the prompt and the
    output, and the other two cover the output.
    """
    penalties = repetition_penalty, presence_penalty, frequency_penalty
    return operators.apply_penalties(logits, row_indices, token_counts, logit_bias, *penalties)


def select_and_append(
    probs: Tensor,
    candidates: Tensor,
    hidden_states: Tensor,
    inverse_norms: Tensor,
    block_tables: Tensor,
    lengths: Tensor,
    alpha: Tensor,
    mean: Tensor | None = None,
    inverse_std: Tensor | None = None,
) -> Tensor:
    """The index [B] int64 of the best of `candidates` [B, K, H], against each row's first `lengths` cached states.

    Position p of row b is slot `block_tables[b, p // 16] * 16 + p % 16` of `hidden_states` [slots, H] and
    `inverse_norms` [slots] float32. The winner is written at position `lengths[b]`; `lengths` (int32) is not changed.
    A row of length -1 is skipped: its result is 0. Other slots and later table entries have no effect.

    With `mean` and `inverse_std` [H], the candidates are standardized first. A candidate with a negative probability
    or a NaN score is never selected.
    """
    return operators.select_and_append(
        probs, candidates, hidden_states, inverse_norms, block_tables, lengths, alpha, mean, inverse_std
    )
