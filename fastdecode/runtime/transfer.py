"""Copies between the host and the device that make neither wait."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer with another alignment


def _is_host_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu


class InputBuffers:
    """Device copies of named tuples of CPU tensors. They share one buffer, so an update is one transfer."""

    def __init__(self, batches: Sequence[Any], device: torch.device) -> None:
        """`batches` give the shapes and dtypes. Their fields that are not CPU tensors are kept as they are."""
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in self._get_host_tensors(batches)]
        self._staging = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        self._buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        staging_parts, device_parts = (iter(buffer.split(sizes)) for buffer in (self._staging, self._buffer))

        def create_view(part: Tensor, like: Tensor) -> Tensor:
            return part[: like.nbytes].view(like.dtype).view(like.shape)

        self._staging_views = [create_view(next(staging_parts), t).numpy() for t in self._get_host_tensors(batches)]
        self.batches = [
            batch._make(create_view(next(device_parts), value) if _is_host_tensor(value) else value for value in batch)
            for batch in batches
        ]

    @property
    def tensors(self) -> list[Tensor]:
        """The memory that holds the latest values, on the host and on the device."""
        return [self._staging, self._buffer]

    def upload_values(self, batches: Sequence[Any]) -> list[Any]:
        for view, tensor in zip(self._staging_views, self._get_host_tensors(batches), strict=True):
            view[...] = tensor.numpy()
        # torch's allocator reuses pinned memory only after the transfer has finished.
        is_cuda = self._buffer.is_cuda
        self._buffer.copy_(self._staging.pin_memory() if is_cuda else self._staging, non_blocking=is_cuda)
        return self.batches

    @staticmethod
    def _get_host_tensors(batches: Sequence[Any]) -> list[Tensor]:
        return [value for batch in batches for value in batch if _is_host_tensor(value)]


def upload_batches(batches: Sequence[Any], device: torch.device) -> Sequence[Any]:
    return batches if device.type == "cpu" else InputBuffers(batches, device).upload_values(batches)


class AsyncHostCopy:
    """Starts copying `tensors` to the host. Later work on the stream may overwrite them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        is_cuda = tensors[0].is_cuda
        self._copies = [tensor.to("cpu", non_blocking=is_cuda, copy=True) for tensor in tensors]
        self._event = torch.cuda.current_stream(tensors[0].device).record_event() if is_cuda else None

    def get_lists(self) -> list[Any]:
        """Waits for the copies."""
        if self._event is not None:
            self._event.synchronize()
        return [copy.tolist() for copy in self._copies]
