"""Backend selection, and the once-per-device self-test of each kernel."""

import functools
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Callable
from types import ModuleType

import torch

BACKENDS = ("auto", "torch", "triton")
_MIN_NUMBA_VOCAB = 4096  # a smaller vocabulary is not worth compiling a kernel for

_self_test_errors: dict[tuple[str, torch.device], str | None] = {}  # None: the kernel passed its self-test
_warned_keys: set[tuple[str, torch.device]] = set()
_lock = threading.RLock()


def check_backend(backend: str, label: str = "backend") -> str:
    if backend not in BACKENDS:
        raise ValueError(f"{label} must be 'auto', 'torch' or 'triton', got {backend!r}.")
    return backend


def _resolve_backend(backend: str) -> str:
    if backend == "auto":
        return check_backend(os.environ.get("FASTDECODE_BACKEND") or "auto", "FASTDECODE_BACKEND")
    return check_backend(backend)


@functools.cache
def _is_triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def should_use_triton(device: torch.device, backend: str = "auto") -> bool:
    """Whether `backend` means Triton on `device`. Raises if it is 'triton' and Triton cannot run there."""
    backend = _resolve_backend(backend)
    if backend != "triton":
        return backend == "auto" and device.type == "cuda" and _is_triton_installed()
    if not _is_triton_installed():
        raise ValueError("backend is 'triton', but Triton is not installed. Install it, or use 'torch'.")
    if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        raise ValueError(
            f"backend is 'triton', but the tensors are on {device}. Move them to a GPU, use 'torch', "
            "or set TRITON_INTERPRET=1 to interpret the kernels on a CPU."
        )
    return True


def allows_numba_kernels(backend: str = "auto") -> bool:
    return _resolve_backend(backend) != "torch"


def should_use_numba_sampler(vocab_size: int, backend: str = "auto") -> bool:
    return vocab_size >= _MIN_NUMBA_VOCAB and allows_numba_kernels(backend)


@functools.cache
def import_cpu_kernels(name: str) -> ModuleType | None:
    """A module of Numba kernels, or None where Numba is not installed, or torch's threads are not OpenMP's."""
    if (
        sys.platform != "linux"
        or not torch.cpu.get_capabilities().get("avx2")
        or not torch.backends.openmp.is_available()
    ):
        return None
    try:
        return importlib.import_module(f"fastdecode_kernels.cpu.{name}") if importlib.util.find_spec("numba") else None
    except (ImportError, OSError, AttributeError) as error:  # NumPy is too new for Numba, or torch lacks a symbol
        message = f"The Numba kernels cannot be loaded ({type(error).__name__}: {error}). Using PyTorch instead."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _run_self_test(self_test: Callable[[torch.device], bool], device: torch.device) -> str | None:
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return None if self_test(device) else "its result differs from PyTorch's"
    except Exception as error:  # a compiler or a driver can raise anything
        return f"{type(error).__name__}: {error}"


def verify_kernel(
    name: str, device: torch.device, self_test: Callable[[torch.device], bool], backend: str = "auto"
) -> bool:
    """`should_use_triton`, provided that the kernel `name` passes `self_test`, which runs once per device.

    `self_test` must use a private generator. It synchronizes with the device, which stream capture forbids. During a
    capture it is deferred to the next call, and an untested kernel runs only if the backend is 'triton'.
    """
    return should_use_triton(device, backend) and check_self_test(f"Triton {name}", device, self_test, backend)


def check_self_test(
    name: str, device: torch.device, self_test: Callable[[torch.device], bool], backend: str = "auto"
) -> bool:
    """Whether the kernel `name` passes `self_test`. A failure warns once, or raises if the backend is 'triton'."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    key = (name, device)
    if key not in _self_test_errors:
        if _is_capturing(device):
            return _resolve_backend(backend) == "triton"
        with _lock:
            if key not in _self_test_errors:
                _self_test_errors[key] = _run_self_test(self_test, device)
    if _self_test_errors[key] is None:
        return True
    message = f"The {name} kernel failed its check on {device} ({_self_test_errors[key]})."
    if _resolve_backend(backend) == "triton":
        raise RuntimeError(f"{message} Use the backend 'torch'.")
    with _lock:
        if key not in _warned_keys:
            _warned_keys.add(key)
            warnings.warn(f"{message} Using PyTorch instead.", RuntimeWarning, stacklevel=2)
    return False
