import pytest

from fastdecode import Engine
from tests import tiny
from tests.cli.helpers import BatchCommand
from tests.tiny_text import save_checkpoint


@pytest.fixture(scope="session")
def model():
    return tiny.build_model("llama")


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), model)


@pytest.fixture
def batch(checkpoint, tmp_path):
    return BatchCommand(checkpoint, tmp_path)


@pytest.fixture
def submitted_prompts(monkeypatch):
    """The token ids of every prompt that is added to an engine."""
    prompts, enqueue_request = [], Engine.enqueue_request

    def record_request(engine, request):
        prompts.append(list(request.token_ids))
        return enqueue_request(engine, request)

    monkeypatch.setattr(Engine, "enqueue_request", record_request)
    return prompts
