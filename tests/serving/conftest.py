import pytest

from tests.serving.fixtures import Server, save_text_model


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(model_directory, tmp_path_factory):
    with Server(model_directory, tmp_path_factory.mktemp("server")) as server:
        yield server
