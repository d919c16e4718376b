"""The fused sampling filters as a transformers logits processor."""

from torch import Tensor
from transformers import LogitsProcessor

from fastdecode import ops
from fastdecode.config import check_parameter
from fastdecode.ops.backend import check_backend
from fastdecode.ops.filters import SamplingFilters


class FilterLogitsProcessor(LogitsProcessor):
    """Temperature and the sampling filters in one call of `ops.filter_logits`, whose arguments it takes.

    transformers runs its own filters after this one, so disable them: `generate(..., top_k=0)`.
    """

    def __init__(
        self,
        *,
        temperature: float | Tensor | None = 1.0,
        top_k: int | Tensor | None = 0,
        top_p: float | Tensor | None = 1.0,
        min_p: float | Tensor | None = 0.0,
        typical_p: float | Tensor | None = 1.0,
        epsilon_cutoff: float | Tensor | None = 0.0,
        eta_cutoff: float | Tensor | None = 0.0,
        top_n_sigma: float | Tensor | None = 0.0,
        backend: str = "auto",
    ) -> None:
        values = temperature, top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, top_n_sigma
        self.filters = dict(zip(SamplingFilters._fields, values, strict=True))
        self.backend = check_backend(backend)
        for name, value in self.filters.items():
            if value is not None and not isinstance(value, Tensor):  # a tensor is checked against the scores
                check_parameter(name, value)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return ops.filter_logits(scores, backend=self.backend, **self.filters)  # type: ignore[arg-type]
