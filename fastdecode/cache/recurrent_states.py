"""The states of recurrent layers: a slot for each sequence, beside its blocks."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdecode.cache.memory import allocate_zeros
from fastdecode.cache.spec import KVCacheSpec
from fastdecode.ops.backend import allows_numba_kernels, import_cpu_kernels

_MIN_KERNEL_ELEMENTS = 2**12  # of one state; a smaller model is not worth compiling a kernel for


class RecurrentStateCache:
    """One tensor [layers, slots, ...] for each distinct `StateSpec`, which is a group.

    A forward pass only reads the states. It returns each token's update, and `append_tokens` applies those of the
    accepted tokens, so a rejected candidate, a rejected draft and a failed pass leave no trace.
    """

    def __init__(self, spec: KVCacheSpec, slot_count: int) -> None:
        self.groups = list(dict.fromkeys(spec.states))
        self.tensors = [
            allocate_zeros((spec.states.count(state), slot_count, *state.shape), state.dtype, spec.device)
            for state in self.groups
        ]
        self.update_count = sum(1 if state.is_convolution else 3 for state in self.groups)
        planes = [iter(tensor.unbind()) for tensor in self.tensors]
        # For each state in `spec.states`: its group and its tensor [slots, ...].
        self.layers = [(group, next(planes[group])) for group in map(self.groups.index, spec.states)]

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Reads all `sources` before it writes any of `targets`."""
        pairs = [(source, target) for source, target in zip(sources, targets, strict=True) if source != target]
        for tensor in self.tensors if pairs else ():
            source_slots, target_slots = _upload_indices(pairs, tensor.device).unbind(1)
            tensor.index_copy_(1, target_slots, tensor.index_select(1, source_slots))

    def write_states(self, states: Sequence[Tensor], slots: Sequence[int]) -> None:
        """`states` has one tensor [layers, len(slots), ...] for each group."""
        for tensor, values in zip(self.tensors, states, strict=True):
            tensor.index_copy_(1, _upload_indices(slots, tensor.device), values.to(tensor.dtype))

    def append_tokens(self, updates: Sequence[Tensor], token_indices: Tensor, slots: Sequence[int]) -> None:
        """Advances slot `slots[i]` by the token `token_indices[i]` of `updates`, which are [layers, tokens, ...].

        A convolution group has one update, its inputs. Any other group has three, `decay`, `left` and `right`, and
        its new state is `decay * state + outer(left, right)`.
        """
        order = sorted(range(len(slots)), key=slots.__getitem__)
        if order != list(range(len(slots))):
            token_indices = token_indices[_upload_indices(order, token_indices.device)]
        selected = [update.index_select(1, token_indices[: len(slots)]) for update in updates]
        for _, run in itertools.groupby(range(len(order)), lambda index: slots[order[index]] - index):
            indices = list(run)  # consecutive slots are updated in place, through one view
            first_slot, parts = (
                slots[order[indices[0]]],
                (part.narrow(1, indices[0], len(indices)) for part in selected),
            )
            for group, tensor in zip(self.groups, self.tensors, strict=True):
                states = tensor.narrow(1, first_slot, len(indices))
                if group.is_convolution:
                    states.copy_(torch.cat([states[:, :, 1:], next(parts).unsqueeze(2)], 2))
                else:
                    _update_matrices(states, *itertools.islice(parts, 3))


def _update_matrices(states: Tensor, decay: Tensor, left: Tensor, right: Tensor) -> None:
    is_large = states.is_cpu and states.dim() == 5 and math.prod(states.shape[2:]) >= _MIN_KERNEL_ELEMENTS
    is_expected = (decay.shape, left.shape) == ((*states.shape[:3], 1, 1), states.shape[:4])
    if is_large and is_expected and allows_numba_kernels() and (kernels := import_cpu_kernels("recurrent")):
        kernels.update_states(states, decay.float(), left.float(), right.float())  # one pass over the states, not two
    else:
        states.mul_(decay).addcmul_(left.unsqueeze(-1), right.unsqueeze(-2))


def _upload_indices(values: Sequence[object], device: torch.device) -> Tensor:
    return torch.tensor(values, device="cpu").to(device, non_blocking=True)
