"""`fastdecode generate` and `fastdecode serve` as subprocesses, which must run on Triton kernels in CUDA graphs."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.gpu.context import JobContext
from fastdecode.bench.server import start_server

_MODEL_NAME, _PROMPT, _OUTPUT_LENGTH = "SmolLM2-135M", "The lighthouse keeper", 64
_MIN_REPLAY_FRACTION = 0.75  # of the tokens; the first steps of each shape run eagerly
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

type CommandRunner = Callable[[list[str], list[str], dict[str, str]], int]  # returns the number of generated tokens


def _save_checkpoint(context: JobContext, directory: Path) -> None:
    """Random weights, and a byte-level tokenizer whose other tokens are the words " w0", " w1", ..."""
    model = context.get_model_source(_MODEL_NAME).load_model()
    symbols = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"\u0120w{index}" for index in range(model.config.vocab_size - len(symbols))]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=symbols[0], eos_token=symbols[1])
    tokenizer.chat_template = _CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)


def _run_generate(program: list[str], model_arguments: list[str], environment: dict[str, str]) -> int:
    command = [*program, "generate", _PROMPT, f"--max-new-tokens={_OUTPUT_LENGTH}", "--model", *model_arguments]
    process = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    print(process.stderr)
    if process.returncode or not process.stdout.removeprefix(_PROMPT).strip():
        raise ChildProcessError(f"exit code {process.returncode}, stderr ends with {process.stderr[-200:]!r}")
    return int(re.findall(r"(\d+) tokens in", process.stderr)[-1])


def _run_server(program: list[str], model_arguments: list[str], environment: dict[str, str]) -> int:
    """A streamed chat completion with sampling, and a completion with contrastive search."""
    import httpx

    command = [*program, "serve", *model_arguments, "--served-model-name=model", "--cache-gib=0.5"]
    common = {"model": "model", "max_tokens": _OUTPUT_LENGTH, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": _PROMPT}], "temperature": 1.0, "top_p": 0.9, "seed": 0}
    chat |= {"stream": True, "stream_options": {"include_usage": True}}
    with start_server(command, environment) as url, httpx.Client(base_url=url, timeout=None, trust_env=False) as client:

        def post_request(path: str, body: dict[str, object]) -> str:
            if not (response := client.post(path, json=common | body)).is_success:
                raise RuntimeError(f"{path} returned {response.status_code}: {response.text}")
            return response.text

        events = re.findall(r"^data: (.*?)\r?$", post_request("/v1/chat/completions", chat), re.MULTILINE)
        completion = json.loads(post_request("/v1/completions", {"prompt": _PROMPT, "penalty_alpha": 0.6, "top_k": 4}))
    chunks = [json.loads(event) for event in events if event != "[DONE]"]
    if not chunks[-1].get("usage") or not completion["choices"][0]["text"]:
        raise RuntimeError(f"The chat stream ended with {chunks[-1]}, and the completion was {completion}.")
    return sum(response["usage"]["completion_tokens"] for response in (chunks[-1], completion))


def check_command(context: JobContext, name: str) -> None:
    context.wait_for_gpu()
    if name == "serve" and not importlib.util.find_spec("fastapi"):
        context.write_row({"command": name, "skipped": "the serve extra is not installed"})
        return
    run_command: CommandRunner = _run_server if name == "serve" else _run_generate
    with tempfile.TemporaryDirectory() as directory:
        checkpoint, trace_path = Path(directory, "checkpoint"), Path(directory, "trace.json")
        _save_checkpoint(context, checkpoint)
        program = [sys.executable, "-W", "error::RuntimeWarning", "-m", "benchmarks.gpu.traced_cli", str(trace_path)]
        environment = os.environ | {"FASTDECODE_BACKEND": "torch" if context.is_toy else "triton"}
        token_count = run_command(program, [str(checkpoint), f"--device={context.device}"], environment)
        trace = json.loads(trace_path.read_text())
    context.write_row({"command": name, "token_count": token_count} | trace)
    uses_graphs = trace["captured_kernels"] and trace["replay_count"] >= _MIN_REPLAY_FRACTION * token_count
    if not uses_graphs and not context.is_toy:
        raise RuntimeError(f"{token_count} tokens did not come from Triton kernels in CUDA graphs: {trace}")
