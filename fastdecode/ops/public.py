"""The public functions: argument checks in front of the operators."""

from typing import Any

import torch
from torch import Tensor

from fastdecode.config import MAX_CANDIDATES, check_integer
from fastdecode.ops import arguments, operators
from fastdecode.ops.arguments import FLOAT_DTYPES, INTEGER_DTYPES
from fastdecode.ops.backend import check_backend
from fastdecode.ops.filters import SamplingFilters
from fastdecode.ops.noise import generate_sampling_noise
from fastdecode_kernels.constants import MIN_TEMPERATURE


def _check_logits_and_filters(logits: Tensor, *values: Any) -> tuple[Tensor, SamplingFilters]:
    logits = arguments.check_tensor("logits", logits, FLOAT_DTYPES, B=None, V=None)
    arguments.check_nonempty("logits", logits, 1, "token")
    checked = [
        arguments.check_row_parameter(name, value, logits)
        for name, value in zip(SamplingFilters._fields, values, strict=True)
    ]
    return logits, SamplingFilters(*checked)


def _check_states(candidates: Tensor, context: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    candidates = arguments.check_tensor("candidates", candidates, FLOAT_DTYPES, B=None, K=None, H=None)
    arguments.check_nonempty("candidates", candidates, 1, "candidate")
    arguments.check_nonempty("candidates", candidates, 2, "hidden dimension")
    (row_count, _, hidden_size), device = candidates.shape, candidates.device
    context = arguments.check_tensor("context", context, FLOAT_DTYPES, device, B=row_count, T=None, H=hidden_size)
    if mask is not None:
        mask = arguments.check_tensor("mask", mask, (torch.bool,), device, B=row_count, T=context.shape[1])
    return candidates, context, mask


def filter_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor | None = 1.0,
    top_k: int | Tensor | None = 0,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    typical_p: float | Tensor | None = 1.0,
    epsilon_cutoff: float | Tensor | None = 0.0,
    eta_cutoff: float | Tensor | None = 0.0,
    top_n_sigma: float | Tensor | None = 0.0,
    token_bitmask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`logits / temperature` as [B, V] float32, with -inf where a filter drops a token.

    The order is top-n-sigma, top-k, top-p, min-p, typical, epsilon and eta, each over what the earlier ones keep.
    Each parameter is a scalar, a [B] tensor, or None to disable it. A temperature below 1e-5 or a top_k of 1 keeps
    only the argmax. A row with NaN or +inf is not filtered, so the error stays detectable. Before all filters, a
    token is dropped unless its bit in `token_bitmask` [B, ceil(V / 32)] int32 is set.
    """
    logits, filters = _check_logits_and_filters(
        logits, temperature, top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, top_n_sigma
    )
    token_bitmask = arguments.check_token_bitmask(token_bitmask, logits)
    parameters = operators.flatten_parameters(*filters)
    return operators.filter_logits(logits, token_bitmask, check_backend(backend), *parameters)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor | None = 1.0,
    top_k: int | Tensor | None = 0,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    typical_p: float | Tensor | None = 1.0,
    epsilon_cutoff: float | Tensor | None = 0.0,
    eta_cutoff: float | Tensor | None = 0.0,
    top_n_sigma: float | Tensor | None = 0.0,
    token_bitmask: Tensor | None = None,
    generator: torch.Generator | None = None,
    seeds: Tensor | None = None,
    offsets: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """One token per row, [B] int64, sampled from the softmax of `filter_logits`.

    With `generator`, or the default one, the tokens and the generator's state are those of `torch.multinomial`.
    With `seeds` and `offsets` ([B] integers; the offset counts the tokens generated so far) a row's token depends
    only on that row, which is also faster. A row with NaN or +inf, or all -inf, gives token 0.
    """
    logits, filters = _check_logits_and_filters(
        logits, temperature, top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, top_n_sigma
    )
    token_bitmask = arguments.check_token_bitmask(token_bitmask, logits)
    (row_count, vocab_size), device, noise = logits.shape, logits.device, None
    backend = check_backend(backend)
    if generator is not None:
        arguments.check_generator(generator, device)
    if (seeds is None) != (offsets is None):
        given, missing = ("seeds", "offsets") if offsets is None else ("offsets", "seeds")
        raise ValueError(f"{given} was given, but {missing} is None. Pass both, as [B] int64 tensors.")
    if seeds is not None:
        if generator is not None:
            raise ValueError(f"generator must be None when seeds are given, got {generator!r}. Pass one or the other.")
        seeds = arguments.check_tensor("seeds", seeds, INTEGER_DTYPES, device, B=row_count).long()
        offsets = arguments.check_tensor("offsets", offsets, INTEGER_DTYPES, device, B=row_count).long()
    elif isinstance(filters.temperature, Tensor) or filters.temperature >= MIN_TEMPERATURE:
        noise = generate_sampling_noise(row_count, vocab_size, device, generator, backend=backend)
    parameters = operators.flatten_parameters(*filters)
    return operators.sample_tokens(logits, token_bitmask, noise, seeds, offsets, backend, *parameters)[0]


def compute_logprobs(
    logits: Tensor, token_ids: Tensor, top_n: int = 0, *, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-softmax of `logits` [B, V] at `token_ids`, which is [B] or [B, K], without a [B, V] temporary.

    Returns those float32 values, then the values and the ids [B, top_n] of the most likely tokens, by descending logit
    and ascending id. An id outside the vocabulary gives NaN, as does a row with NaN or +inf, or all -inf.
    """
    logits = arguments.check_tensor("logits", logits, FLOAT_DTYPES, B=None, V=None)
    arguments.check_nonempty("logits", logits, 1, "token")
    is_vector = isinstance(token_ids, Tensor) and token_ids.dim() < 2
    sizes = {"B": logits.shape[0]} if is_vector else {"B": logits.shape[0], "K": None}
    token_ids = arguments.check_tensor("token_ids", token_ids, INTEGER_DTYPES, logits.device, **sizes).long()
    top_n = check_integer("top_n", top_n, 0, min(logits.shape[1], MAX_CANDIDATES))
    token_logprobs, top_logprobs, top_token_ids = operators.compute_logprobs(
        logits, token_ids[:, None] if is_vector else token_ids, top_n, check_backend(backend)
    )
    return token_logprobs[:, 0] if is_vector else token_logprobs, top_logprobs, top_token_ids


def max_cosine_similarity(
    candidates: Tensor, context: Tensor, mask: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """[B, K] float32: each candidate's [B, K, H] maximum cosine with a state of its row's context [B, T, H].

    States where `mask` [B, T] is False are ignored, even if they are NaN. If all are masked, the result is 0.
    """
    return operators.max_cosine_similarity(*_check_states(candidates, context, mask), check_backend(backend))


def contrastive_select(
    probs: Tensor,
    candidates: Tensor,
    context: Tensor,
    alpha: float | Tensor | None,
    mask: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """[B] int64: the index of the first maximum of `(1 - alpha) * probs - alpha * max_cosine_similarity(...)`.

    A candidate with a negative probability or a NaN score is never selected. If none remains, the result is 0.
    """
    candidates, context, mask = _check_states(candidates, context, mask)
    probs = arguments.check_tensor(
        "probs", probs, FLOAT_DTYPES, candidates.device, B=candidates.shape[0], K=candidates.shape[1]
    )
    alphas = operators.flatten_parameters(arguments.check_row_parameter("alpha", alpha, probs))
    return operators.contrastive_select(probs, candidates, context, mask, check_backend(backend), *alphas)
