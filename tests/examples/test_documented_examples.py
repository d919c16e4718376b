"""Runs the code blocks of the README and of the `LLM` pages. A tiny checkpoint stands in for the model they name."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from fastdecode.cli.options import DEFAULT_MODEL
from tests import tiny
from tests.serving.fixtures import wait_until
from tests.tiny_text import run_cli, save_checkpoint

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = tiny.build_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048)
    return save_checkpoint(tmp_path_factory.mktemp("model"), model, tokenizer)


def read_code_blocks(page, languages):
    """Of a diff, the new version."""
    blocks = re.findall(rf"^```({languages})\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [re.sub(r"(?m)^(-.*\n|[ +])", "", code) if language == "diff" else code for language, code in blocks]


def read_readme_commands(*prefix):
    lines = "".join(read_code_blocks("README.md", "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(command, comments=True) for line in lines for command in line.split("&&")]
    return [command for command in commands if command and command[: len(prefix)] == list(prefix)]


@pytest.mark.filterwarnings("error::RuntimeWarning", "error:.*weights have changed", "error:.*doesn't use")
@pytest.mark.parametrize(
    ("page", "last_name"),
    [
        ("README.md", "results"),
        ("docs/offline.md", "question"),
        ("docs/training.md", "best"),
        ("docs/vllm.md", "result"),
    ],
)
def test_the_python_blocks_run(checkpoint, page, last_name):
    namespace = {}
    for code in read_code_blocks(page, "python|diff"):
        exec(code.replace(f'"{DEFAULT_MODEL}"', repr(checkpoint)), namespace)
    assert namespace[last_name]


def test_every_readme_command_is_run_here_or_by_ci():
    names = {" ".join(command[: 1 + (command[0] == "fastdecode")]) for command in read_readme_commands()}
    assert names == {"pip", "pytest", "curl", "fastdecode generate", "fastdecode serve"}


def test_the_readme_generate_command_runs(checkpoint):
    [command] = read_readme_commands("fastdecode", "generate")
    run = run_cli(*command[1:], "--model", checkpoint)
    assert run.code == 0 and run.out.startswith(command[2]) and "128 tokens in" in run.err


@pytest.mark.skipif(shutil.which("curl") is None, reason="needs curl")
def test_the_readme_server_answers_the_readme_request(checkpoint, tmp_path):
    [serve_command], [curl_command] = read_readme_commands("fastdecode", "serve"), read_readme_commands("curl")
    arguments = [checkpoint if argument == DEFAULT_MODEL else argument for argument in serve_command]
    log_path, environment = tmp_path / "server.log", os.environ | {"OMP_NUM_THREADS": "1"}
    with log_path.open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", *arguments, "--port", "0"], stderr=log, env=environment)

    def read_address():
        assert process.poll() is None, log_path.read_text()
        return re.search(r"at http://(\S+)/v1", log_path.read_text())

    try:
        address = wait_until(read_address)[1]
        assert curl_command[1].startswith("127.0.0.1:8000/")
        command = [argument.replace("127.0.0.1:8000", address) for argument in curl_command]
        response = subprocess.run([*command, "--noproxy", "*"], capture_output=True, check=True, timeout=120)
    finally:
        process.kill()
        process.wait()
    assert json.loads(response.stdout)["choices"][0]["message"]["content"]
