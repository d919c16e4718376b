"""Detects, cheaply and without keeping it alive, that a model's weights were changed in place."""

import weakref

import torch
from torch import Tensor, nn

from fastdecode.models.compat.torch_internals import get_own_parameters, get_tensor_version, iterate_modules

_PROBED_TENSOR_COUNT, _PROBED_VALUE_COUNT = 8, 64


def _sample_values(tensor: Tensor) -> Tensor | None:
    if type(tensor) is not nn.Parameter or tensor.is_meta or not tensor.is_contiguous():
        return None
    step = tensor.numel() // _PROBED_VALUE_COUNT | 1  # odd, so that the samples are not all in one column
    return tensor.detach().view(-1)[::step].clone()


class WeightChangeDetector:
    """Compares the version counter of every parameter, and a sample of the values of a few.

    Fused optimizers and writes to `.data` do not increment a version counter.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.record_state()

    def record_state(self) -> None:
        parameters = self._list_parameters()
        self._versions = [*map(get_tensor_version, parameters)]
        indices = [index for index, tensor in enumerate(parameters) if tensor.requires_grad] or range(len(parameters))
        # An odd step, so that tensors which come in pairs, such as LoRA's A and B, are both probed.
        probed_indices = indices[:: len(indices) // _PROBED_TENSOR_COUNT | 1]
        self._samples = {index: _sample_values(parameters[index]) for index in probed_indices}

    def has_changed(self) -> bool:
        """False once the model is deleted. Moving it to another device or dtype is not a change."""
        if not (parameters := self._list_parameters()):
            return False
        if [*map(get_tensor_version, parameters)] != self._versions:
            return True
        for index, expected in self._samples.items():
            actual = _sample_values(parameters[index])
            if actual is None or expected is None or (actual.dtype, actual.device) != (expected.dtype, expected.device):
                continue
            if not actual.view(torch.uint8).equal(expected.view(torch.uint8)):  # as bytes, since NaN differs from NaN
                return True
        return False

    def _list_parameters(self) -> list[Tensor]:
        model = self._model()
        return (
            [] if model is None else [item for module in iterate_modules(model) for item in get_own_parameters(module)]
        )
