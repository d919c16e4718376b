"""Tests a local Ray instance on loopback. Each test runs it in a subprocess, because Ray's state is global."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from ipaddress import ip_address

import openai
import psutil
import pytest

from tests.serving.fixtures import MODEL_NAME, Server, assert_error, build_tokenizer, generate_greedy_text, wait_until

pytestmark = [
    pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed; it has no build for Python 3.15"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client warns about /v1/completions
]

_SCRIPT_HEADER = """
import json, os, sys, time
from pathlib import Path

model_directory, output_directory, argument = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])

def load():
    from transformers import AutoModelForCausalLM, AutoTokenizer
    return AutoModelForCausalLM.from_pretrained(model_directory), AutoTokenizer.from_pretrained(model_directory)
"""

_DATASET_SCRIPT = """
from fastdecode import DecodingParams
from fastdecode.serving.distributed import generate_dataset

def load_with_barrier():
    # A worker records its first step and waits for the other's, so that start-up order cannot affect the result.
    from fastdecode import Engine
    step = Engine.step

    def step_after_barrier(engine):
        Engine.step, deadline = step, time.monotonic() + 60
        (output_directory / f"worker-{os.getpid()}").touch()
        while len(list(output_directory.glob("worker-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return step(engine)

    Engine.step = step_after_barrier
    return load()

params = DecodingParams(max_new_tokens=6, n=2, do_sample=True, top_k=1, logprobs=1, prompt_logprobs=0)
result = generate_dataset(argument, load_with_barrier, params, workers=2, chat=True).take_all()
"""

_DEPLOY_SCRIPT = """
import asyncio, httpx
from ray import serve
from fastdecode.serving.distributed import deploy
from fastdecode.serving.http.app import ApiSettings

port, other_port = argument
url, result = f"http://127.0.0.1:{port}/v1/completions", {}

async def send_requests(request_count):
    async with httpx.AsyncClient(timeout=120, trust_env=False, limits=httpx.Limits()) as client:
        body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True}
        responses = await asyncio.gather(*(client.post(url, json=body) for _ in range(request_count)))
    return sorted({(response.status_code, response.text) for response in responses if response.is_error})

deploy(load, ApiSettings(name="tiny"), port=port, max_batch=1, max_queue=0)
result["overload"] = asyncio.run(send_requests(150))
serve.delete("fastdecode")
result["deleted"] = asyncio.run(send_requests(1))
try:
    deploy(load, ApiSettings(name="tiny"), port=other_port)
except ValueError as error:
    result["conflict"] = str(error)
"""


def get_free_ports(port_count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(port_count)]


def run_script(script, model_directory, output_directory, argument):
    """Returns the value that `script` assigns to `result`."""
    source = f"{_SCRIPT_HEADER}{script}(output_directory / 'result.json').write_text(json.dumps(result))"
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    command = [sys.executable, "-c", source, model_directory, str(output_directory), json.dumps(argument)]
    subprocess.run(command, env=environment | {"OMP_NUM_THREADS": "1"}, check=True, timeout=400)
    return json.loads((output_directory / "result.json").read_text())


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_two_replicas_serve_the_api_on_loopback_and_leave_no_process(model_directory, tmp_path):
    flags = "--replicas", "2", "--allowed-host", "llm.example", "--allowed-origin", "http://app.example"
    with Server(model_directory, tmp_path, *flags) as server:

        def generate_text(index):
            fields = {"model": MODEL_NAME, "prompt": f"fox {index}", "temperature": 0, "stream": bool(index % 2)}
            response = server.client.completions.create(**fields)
            return "".join(chunk.choices[0].text for chunk in (response if index % 2 else [response]))

        with ThreadPoolExecutor(4) as pool:
            texts = list(pool.map(generate_text, range(8)))
        assert texts == [generate_greedy_text(f"fox {index}", 16) for index in range(8)]
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
        with pytest.raises(openai.BadRequestError):
            server.client.completions.create(model=MODEL_NAME, prompt="a", best_of=3)
        for header, allowed, rejected in ("Host", "llm.example", "a.example"), ("Origin", "http://app.example", "null"):
            assert server.http.get("/v1/models", headers={header: allowed}).status_code == 200
            response = server.http.get("/v1/models", headers={header: rejected})
            assert_error(response, 403, rejected, header, f"{header.lower()}_not_allowed")
        children = psutil.Process(server.process.pid).children(recursive=True)
        commands, addresses = [], []
        for process in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                commands.append(" ".join(process.cmdline()))
                addresses += [ip_address(c.laddr.ip) for c in process.net_connections() if c.status == "LISTEN"]
        assert sum("ServeReplica" in command for command in commands) == 2
        assert not any("dashboard.py" in command for command in commands)
        assert addresses and all(
            (getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses
        )
    assert server.process.returncode == 0
    wait_until(lambda: all(map(has_exited, children)))


@pytest.fixture(scope="module")
def deploy_result(model_directory, tmp_path_factory):
    ports = get_free_ports(2)
    return run_script(_DEPLOY_SCRIPT, model_directory, tmp_path_factory.mktemp("deploy"), ports) | {"port": ports[0]}


@pytest.mark.parametrize(
    ("scenario", "expected"), [("overload", (429, "rate_limit_exceeded")), ("deleted", (404, "not_found"))]
)
def test_errors_on_ray_are_error_objects(deploy_result, scenario, expected):
    assert [status for status, _ in deploy_result[scenario]] == [expected[0]]
    assert json.loads(deploy_result[scenario][0][1])["error"]["code"] == expected[1]


def test_deploy_fails_if_serve_already_runs_on_another_port(deploy_result):
    assert f"already running on host 127.0.0.1 and port {deploy_result['port']}" in deploy_result["conflict"]


def test_a_small_dataset_uses_both_workers_and_an_invalid_row_fails_alone(model_directory, tmp_path):
    prompts = [None, "a" * 100_000, "a<|end|>", *(f"fox {index}" for index in range(5))]
    rows = [{"id": index, "prompt": prompt} for index, prompt in enumerate(prompts)]
    results = sorted(run_script(_DATASET_SCRIPT, model_directory, tmp_path, rows), key=lambda row: row["id"])
    assert len(list(tmp_path.glob("worker-*"))) == 2
    missing, oversized, with_control_token, *generations = (row.pop("generation") for row in results)
    assert results == rows
    assert "must be a string" in missing["error"] and "characters exceed" in oversized["error"]
    content_ids = build_tokenizer().encode("user: a<|end|>", split_special_tokens=True)
    assert with_control_token["prompt_tokens"] == len(content_ids + build_tokenizer().encode("<|end|>assistant:"))
    expected_texts = [generate_greedy_text(f"user: {prompt}<|end|>assistant:", 6) for prompt in prompts[3:]]
    assert [generation["text"] for generation in generations] == expected_texts
    for generation in generations:
        assert [output["text"] for output in generation["outputs"]] == [generation["text"]] * 2
        assert len(generation["prompt_logprobs"]) == generation["prompt_tokens"] - 1
        output = generation["outputs"][1]
        assert [entry["top"][0]["token_id"] for entry in output["logprobs"]] == output["token_ids"]
