import gc
import os
from importlib.util import find_spec

import pytest
import torch

from fastdecode.serving.heap import freeze_heap

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported
torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel


def pytest_configure():
    if find_spec("triton"):
        from tests import triton_interpreter  # after TRITON_INTERPRET is set

        triton_interpreter.remove_overheads()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the objects that the imports create. Visiting them takes a tenth of a run."""
    gc.disable()
    try:
        return (yield)
    finally:
        freeze_heap()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def isolate_speculation(tmp_path_factory):
    """Speculation is on by default. These costs make its trees the same in every run, and no user's table is read."""
    from fastdecode.runtime import pass_costs

    costs = pass_costs.PassCosts([1 + 0.03 * size for size in pass_costs.PASS_SIZES], 0.0, 0.0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("FASTDECODE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setattr(pass_costs, "measure_pass_costs", lambda *arguments: (costs, False))
        yield


@pytest.fixture(scope="session")
def device():
    from tests import tiny  # after TRITON_INTERPRET is set

    return tiny.DEVICE
