"""Keeps Python's garbage collector from pausing a server."""

import atexit
import gc


def freeze_heap() -> None:
    """Excludes all live objects from later collections. For a process that the server owns, once the model is loaded.

    A full collection would visit the half a million objects of torch and transformers, while every stream waits.
    """
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton's bindings report frozen objects as leaks
