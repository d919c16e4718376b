"""`generate` on a model that is prepared once."""

from typing import Any

from fastdecode.config import check_integer
from fastdecode.dropin.arguments import unwrap_generative_model
from fastdecode.dropin.generate import run_generate
from fastdecode.dropin.speculation import SpeculationState
from fastdecode.models.weight_update import Weights
from fastdecode.runtime.loaded_model import LoadedModel
from fastdecode.runtime.runner_pool import ModelRunnerPool
from fastdecode.speculative.config import build_speculation_config
from fastdecode.speculative.context import SpeculationStats
from fastdecode.speculative.ngram_table import NgramTable


class Decoder:
    """A snapshot of `model`, with its weights packed for the device. `update_weights` refreshes it.

    On a GPU it keeps its KV cache and the `max_graphs` most recently used decode graphs. `compile=True` also runs the
    decode step's layers through `torch.compile`. `speculate` is the default of its calls.
    """

    def __init__(
        self, model: Any, *, compile: bool = False, max_graphs: int = 8, speculate: bool | int | None = None
    ) -> None:
        unwrap_generative_model(model)
        check_integer("max_graphs", max_graphs, 0)
        build_speculation_config(speculate)
        self.loaded_model = LoadedModel(model, compile=compile)
        causal_lm = self.loaded_model.causal_lm
        self.runner_pool = None if causal_lm is None else ModelRunnerPool(causal_lm, max_graphs)
        # In 16 bits a tree's shape can decide a near-tie, so earlier calls must not influence the drafts.
        keeps_table = causal_lm is not None and causal_lm.cache_spec.dtype.itemsize > 2
        self._speculation = SpeculationState(speculate, NgramTable.create_empty() if keeps_table else None)

    @property
    def stats(self) -> SpeculationStats:
        """Counters of all calls that speculated."""
        return self._speculation.stats

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As `fastdecode.generate`."""
        self.loaded_model.warn_if_stale()
        model, support = self.loaded_model.model, self.loaded_model.support
        return run_generate(model, args, kwargs, support, self.runner_pool, self._speculation)

    def update_weights(self, weights: Weights) -> None:
        """Copies a model, a state dict or (name, tensor) pairs into the snapshot. Invalid ones change nothing.

        No other thread may be in `generate`.
        """
        self.loaded_model.update_weights(weights)
