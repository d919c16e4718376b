"""Device memory: CPU storages with a mark, which their views share."""

import torch
from torch.utils._pytree import tree_leaves

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def _unwrap_batched(tensor):
    """Inside `torch.vmap`, a tensor has no storage of its own."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def list_tensors(*values):
    tensors = (_unwrap_batched(leaf) for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in tensors if torch._C._has_storage(tensor)]


def is_cuda_device(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def is_on_device(tensor):
    tensor = _unwrap_batched(tensor)
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "is_on_device")


def mark_new_tensors(result, inputs):
    """Puts the tensors of `result` that are not views of `inputs` on the device. Returns them by their index."""
    input_storages = {tensor.untyped_storage()._cdata for tensor in inputs}
    new_tensors = {
        index: tensor
        for index, tensor in enumerate(list_tensors(result))
        if tensor.untyped_storage()._cdata not in input_storages and not tensor.is_meta
    }
    for tensor in new_tensors.values():
        tensor.untyped_storage().is_on_device = True
    return new_tensors


def poison_storage(storage):
    """Huge in every dtype, so that a read changes a result."""
    storage.fill_(0x7F)
