"""A model that is prepared once for many calls, as `Decoder` and `Engine` hold it."""

import contextlib
import warnings
from typing import Any

import torch

from fastdecode.models import adapters, families
from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.change_detector import WeightChangeDetector
from fastdecode.models.snapshot import create_snapshot
from fastdecode.models.support import inspect_model
from fastdecode.models.weight_update import Weights, WeightUpdater, unwrap_parallel

_STALE_WEIGHTS = (
    "The model's weights have changed since fastdecode copied them, so this output comes from the old ones. Call "
    "update_weights(model) after each change."
)


class LoadedModel:
    """A snapshot of `model` with packed weights. `causal_lm` is None if the model cannot use the shared cache.

    With `merges_adapters`, the active PEFT adapters of a float32 model are merged. In 16 bits that would round them.
    """

    def __init__(self, model: Any, *, compile: bool = False, merges_adapters: bool = False) -> None:
        self.support, base_model, source = inspect_model(model), families.unwrap_model(model), model
        reason = self.support.unsupported_reason
        if compile and reason:
            raise ValueError(f"compile=True needs the shared cache, which this model cannot use: {reason}.")
        can_merge = merges_adapters and not reason and base_model.dtype == torch.float32
        if can_merge and adapters.find_adapter_layers(base_model):
            with contextlib.suppress(adapters.UnmergeableAdapterError):
                source = adapters.create_merged_model(base_model)
                self.support = inspect_model(source)
        self.model = create_snapshot(source)
        self.causal_lm = (
            None if reason else CausalLM(families.unwrap_model(self.model), compile, self.support.structure)
        )
        self._weight_updater = WeightUpdater(model, source, self.model)
        self._change_detector: WeightChangeDetector | None = WeightChangeDetector(base_model)  # None after a warning

    def update_weights(self, weights: Weights) -> None:
        self._weight_updater.apply_update(weights)
        if self._change_detector is not None:
            if isinstance(weights, torch.nn.Module):
                self._change_detector = WeightChangeDetector(families.unwrap_model(unwrap_parallel(weights)))
            else:
                self._change_detector.record_state()

    def warn_if_stale(self) -> None:
        """Warns, at most once, if the model that the weights came from has changed."""
        if (detector := self._change_detector) is not None and detector.has_changed():
            self._change_detector = None
            warnings.warn(_STALE_WEIGHTS, UserWarning, stacklevel=3)
