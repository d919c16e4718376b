"""CUDA graphs: recorded calls, which are replayed on the memory that they had during the capture."""

import contextlib
import threading
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from tests.mock_cuda.memory import is_on_device, list_tensors, poison_storage

_thread_state = threading.local()


class TensorAddress:
    """As in a graph, it does not keep a device tensor alive, and the value of a CPU scalar is fixed."""

    def __init__(self, tensor):
        self._constant = None if is_on_device(tensor) else tensor.clone()
        self._storage, self._dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def get_tensor(self):
        if self._constant is not None:
            return self._constant
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        assert storage is not None, f"The graph uses a freed {self._dtype} tensor of shape {self._layout[1]}."
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._layout)


class MockGraph:
    """Unlike a GPU, it also runs the calls during the capture. Their results are then overwritten."""

    def __init__(self):
        self.calls, self.storages, self._pool = [], [], None

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode=None):
        self._pool, _thread_state.graph = weakref.WeakSet() if pool is None else pool, self
        self._pool.add(self)

    def capture_end(self):
        _thread_state.graph = None
        self._poison_pool()

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            self._poison_pool()
            for function, arguments, outputs in self.calls:
                args, kwargs = tree_map_only(TensorAddress, TensorAddress.get_tensor, arguments)
                results = list_tensors(function(*args, **kwargs))
                for index, output in outputs.items():
                    output.get_tensor().copy_(results[index])

    def _poison_pool(self):
        """A replay may overwrite the results of every graph in its pool."""
        for graph in self._pool:
            for storage in graph.storages:
                poison_storage(storage)


@contextlib.contextmanager
def capture_graph(graph):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def get_capturing_graph():
    return getattr(_thread_state, "graph", None)


def refuse_during_capture(operation):
    if get_capturing_graph() is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({operation})")


def record_call(function, args, kwargs, new_tensors=None):
    """`new_tensors` are the results that the call allocated, by their index. A `function` of None only allocates."""
    if (graph := get_capturing_graph()) is not None:
        graph.storages += [tensor.untyped_storage() for tensor in (new_tensors or {}).values()]
        if function is not None:
            addresses = tree_map_only(torch.Tensor, TensorAddress, ((args, kwargs), new_tensors or {}))
            graph.calls.append((function, *addresses))
