import pytest
import torch

from fastdecode.bench.model_source import ModelSource
from fastdecode.bench.runner import BenchmarkRunner


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def gpt2(device):
    with BenchmarkRunner(ModelSource("openai-community/gpt2", "float32", device)) as runner:
        yield runner
