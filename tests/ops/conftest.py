import warnings

import pytest
import torch

from fastdecode.ops import backend as ops_backend
from fastdecode.ops import device_penalty, device_sampling, dispatch


@pytest.fixture(params=["torch", "numba", "static", "triton"])
def backend(request, monkeypatch):
    """Resolves "auto" to each implementation. "static" is the PyTorch code for GPUs, run on any device."""
    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "static":
        monkeypatch.setattr(dispatch, "host_sampling", device_sampling)
        monkeypatch.setattr(dispatch, "host_penalty", device_penalty)
    if request.param == "numba":
        if torch.cuda.is_available() or ops_backend.import_cpu_kernels("sampling") is None:
            pytest.skip("the Numba kernels need a CPU tensor, Linux and AVX2")
        monkeypatch.setattr(ops_backend, "_MIN_NUMBA_VOCAB", 1)
        warnings.filterwarnings("error", ".*failed its check")
    monkeypatch.setenv("FASTDECODE_BACKEND", {"triton": "triton", "numba": "auto"}.get(request.param, "torch"))
    return request.param
