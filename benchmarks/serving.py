"""Serving 16 clients on a CPU in float32, against transformers and llama.cpp: the table of docs/serving.md.

    python benchmarks/serving.py [--llama-server PATH] [--quick]

The servers run one at a time, on the same prompts, and generate the same number of tokens. transformers
4.55.4 needs benchmarks/make_reference.py or FASTDECODE_REFERENCE_PYTHON; llama.cpp needs `pip install gguf`.
This file also runs as the process of the transformers baselines, so it has no module-level import of fastdecode.
"""

import argparse
import asyncio
import importlib.util
import itertools
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}
CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 4}
# The attention implementations and token budgets tried for transformers' continuous batching. The fastest is reported.
TUNING_GRID = list(itertools.product(("sdpa", "eager"), (128, 512)))

Request = tuple[list[int], int]  # the prompt ids and the output length
Timestamps = list[float]  # the time a request was sent, then the arrival time of each token
Row = dict[str, Any]


class Workload(NamedTuple):
    client_count: int
    request_count: int
    prompt: tuple[int, int]
    output: tuple[int, int]

    def build_requests(self, tokens: list[int]) -> list[Request]:
        rng = random.Random(0)
        starts = range(0, self.request_count * 300, 300)
        return [(tokens[start : start + rng.randint(*self.prompt)], rng.randint(*self.output)) for start in starts]


FULL, QUICK = Workload(16, 48, (16, 256), (16, 128)), Workload(2, 3, (4, 12), (3, 6))


def summarize_timings(requests: list[Request], timestamps: list[Timestamps]) -> Row:
    seconds = max(times[-1] for times in timestamps) - min(times[0] for times in timestamps)
    intervals_ms = [np.diff(times) * 1000 for times in timestamps]
    first_token_ms = [intervals[0] for intervals in intervals_ms]
    inter_token_ms = np.concatenate([intervals[1:] for intervals in intervals_ms])
    return {
        "tokens_per_s": round(sum(output_length for _, output_length in requests) / seconds, 1),
        "seconds": round(seconds, 1),
        "first_token_ms": np.percentile(first_token_ms, [50, 99]).round().tolist(),
        "between_tokens_ms": np.percentile(inter_token_ms, [50, 99]).round().tolist(),
    }


async def run_clients(
    send_request: Callable[[Request], Awaitable[Timestamps]], requests: list[Request], client_count: int
) -> Row:
    """Each client sends its next request as soon as the previous one completes."""
    remaining, timestamps = iter(requests), []

    async def run_client() -> None:
        for request in remaining:
            timestamps.append(await send_request(request))

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return summarize_timings(requests, timestamps)


def build_warmup_requests(requests: list[Request], client_count: int) -> list[Request]:
    return [(prompt[-8:], 3) for prompt, _ in requests[:client_count]]


def load_model(**options: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, torch_dtype=torch.float32, **options)


def measure_continuous_batching(requests: list[Request], client_count: int) -> Row:
    """Runs in the client process, without HTTP or detokenization overhead."""

    async def run_tuning(attention: str, step_tokens: int, requests: list[Request]) -> Row:
        generation = transformers.GenerationConfig(do_sample=True, eos_token_id=-1, pad_token_id=0, **SAMPLED)
        config = transformers.ContinuousBatchingConfig(block_size=32, num_blocks=400, max_batch_tokens=step_tokens)
        with load_model(attn_implementation=attention).continuous_batching_context_manager(
            generation_config=generation, continuous_batching_config=config
        ) as manager:

            async def send_request(request: Request) -> Timestamps:
                timestamps, outputs = [time.perf_counter()], asyncio.Queue[Any]()
                manager.register_result_handler(name := f"request-{next(request_counter)}", outputs.put_nowait)
                manager.add_request(request[0], name, max_new_tokens=request[1], streaming=True)
                while len(timestamps) <= request[1]:
                    output = await asyncio.wait_for(outputs.get(), 600)
                    if output.error:
                        raise RuntimeError(output.error)
                    timestamps += [time.perf_counter()] * (len(output.generated_tokens) + 1 - len(timestamps))
                return timestamps

            await run_clients(send_request, build_warmup_requests(requests, client_count), client_count)
            return await run_clients(send_request, requests, client_count)

    request_counter = itertools.count()
    tuning_requests = [
        (prompt[: len(prompt) // 4 + 1], output_length // 6 + 2) for prompt, output_length in requests[:client_count]
    ]
    throughputs = {tuning: asyncio.run(run_tuning(*tuning, tuning_requests))["tokens_per_s"] for tuning in TUNING_GRID}
    best = max(throughputs, key=throughputs.__getitem__)
    return asyncio.run(run_tuning(*best, requests)) | {
        "tuning": best,
        "trials": [[*key, speed] for key, speed in throughputs.items()],
    }


def measure_padded_batches(requests: list[Request], client_count: int) -> Row:
    """A batch runs until its longest sequence ends. Tokens count as delivered once they are generated."""
    model = load_model()

    def run_batch(batch: list[Request]) -> Timestamps:
        prompt_length = max(len(prompt) for prompt, _ in batch)
        steps, step_times = max(output_length for _, output_length in batch), []
        ids = torch.tensor([[0] * (prompt_length - len(prompt)) + prompt for prompt, _ in batch])
        mask = torch.tensor([[0] * (prompt_length - len(prompt)) + [1] * len(prompt) for prompt, _ in batch])

        def record_step(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            step_times.append(time.perf_counter())
            return torch.zeros(len(ids), dtype=torch.bool)

        lengths = {"max_new_tokens": steps, "min_new_tokens": steps}
        model.generate(ids, attention_mask=mask, stopping_criteria=[record_step], **lengths, **CONTRASTIVE)
        return step_times

    run_batch(build_warmup_requests(requests, client_count))
    timestamps, send_times = [], [time.perf_counter()] * client_count
    for start in range(0, len(requests), client_count):
        step_times = run_batch(batch := requests[start : start + client_count])
        timestamps += [
            [send_times[index], *step_times[:output_length]] for index, (_, output_length) in enumerate(batch)
        ]
        send_times = [request_times[-1] for request_times in timestamps[start:]]
    return summarize_timings(requests, timestamps)


BASELINES = {"continuous": measure_continuous_batching, "padded": measure_padded_batches}


def run_in_subprocess(python: str, baseline: str, requests: list[Request], client_count: int) -> Row:
    command = [python, __file__, "--baseline", baseline]
    process = subprocess.run(command, input=json.dumps([requests, client_count]), capture_output=True, text=True)
    if process.returncode:
        raise ChildProcessError(f"The baseline {baseline!r} failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


async def measure_server(url: str, method: Row, requests: list[Request], client_count: int) -> Row:
    import httpx

    async def send_request(request: Request) -> Timestamps:
        fields = {"prompt": request[0], "max_tokens": request[1], "ignore_eos": True, "seed": len(request[0])}
        body = fields | method | {"stream": True, "stream_options": {"include_usage": True}}
        timestamps, token_count = [time.perf_counter()], None
        async with http.stream("POST", "/v1/completions", json=body) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line[6:])
                    token_count = (chunk.get("usage") or {}).get("completion_tokens", token_count)
                    if any(choice["text"] for choice in chunk.get("choices", [])):
                        timestamps.append(time.perf_counter())
        if token_count != request[1]:
            raise RuntimeError(f"{url} generated {token_count} tokens, expected {request[1]}. Its last event: {chunk}")
        if len(timestamps) <= token_count:  # the last tokens had no text
            timestamps.append(time.perf_counter())
        return timestamps

    limits = httpx.Limits(max_keepalive_connections=0)  # llama.cpp closes a connection after a stream, unannounced
    async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False) as http:
        await run_clients(send_request, build_warmup_requests(requests, client_count), client_count)
        row = await run_clients(send_request, requests, client_count)
        greedy_request = {"prompt": requests[0][0], "max_tokens": 8, "temperature": 0}
        return row | {
            "greedy_text": (await http.post("/v1/completions", json=greedy_request)).json()["choices"][0]["text"]
        }


def write_gguf(path: Path, model: Any, tokenizer: Any) -> None:
    """The model in float32, as llama.cpp's own converter lays out a Llama."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    config, vocabulary = model.config, json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    token_types, added = gguf.TokenType, tokenizer.added_tokens_decoder
    writer.add_token_types(
        [token_types.CONTROL if i in added else token_types.NORMAL for i in range(config.vocab_size)]
    )
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_llama_cpp(program: str, tokenizer: Any, requests: list[Request], client_count: int) -> Row:
    from fastdecode.bench.server import start_server

    with tempfile.TemporaryDirectory() as directory:
        write_gguf(path := Path(directory, "model.gguf"), load_model(), tokenizer)
        sizes = "--parallel", client_count, "--ctx-size", 512 * client_count, "--threads", torch.get_num_threads()
        with start_server([program, "--model", path, *sizes, "--offline", "--cache-ram", 0]) as url:
            row = asyncio.run(measure_server(url, SAMPLED | {"min_p": 0}, requests, client_count))
    version_output = subprocess.run([program, "--version"], capture_output=True, text=True).stderr
    return row | {"version": " ".join(re.findall(r"version: (.*)", version_output))}


def measure_servers(workload: Workload, llama_server: str | None, notes: list[str]) -> Iterator[Row]:
    from fastdecode.bench.cases import tokenize_corpus
    from fastdecode.bench.runner import find_reference_python
    from fastdecode.bench.server import start_server

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    arguments = workload.build_requests(tokenize_corpus(tokenizer)), workload.client_count
    for name, method in (("sampled", SAMPLED), ("contrastive", CONTRASTIVE)):
        # A new server per method, so that the second one starts with an empty prefix cache.
        with start_server(
            [sys.executable, "-m", "fastdecode", "serve", MODEL, "--device=cpu", "--no-speculate"]
        ) as url:
            fastdecode_result = asyncio.run(measure_server(url, method, *arguments))
            yield {"server": "fastdecode serve", "method": name} | fastdecode_result
    row = run_in_subprocess(sys.executable, "continuous", *arguments)
    yield {"server": f"transformers {row['version']}, continuous batching, no HTTP", "method": "sampled"} | row
    if (python := find_reference_python()) is None:
        notes.append("transformers 4.55.4 was skipped: run benchmarks/make_reference.py.")
    else:
        row = run_in_subprocess(python, "padded", *arguments)
        yield {"server": f"transformers {row['version']}, padded batches, no HTTP", "method": "contrastive"} | row
    if llama_server is None or importlib.util.find_spec("gguf") is None:
        notes.append("llama.cpp was skipped: it needs llama-server and the gguf package.")
    else:
        row = measure_llama_cpp(llama_server, tokenizer, *arguments)
        if row["greedy_text"] != fastdecode_result["greedy_text"]:
            notes.append("llama.cpp's greedy text differs from ours, so the converted model may be wrong.")
        yield {"server": "llama.cpp's server", "method": "sampled"} | row


def format_table(results: Row) -> str:
    rows, machine = sorted(results["rows"], key=lambda row: row["method"], reverse=True), results["machine"]
    throughputs = {row["method"]: row["tokens_per_s"] for row in rows if row["server"].startswith("fastdecode")}
    lines = [
        "| server | method | tokens/s | ours / this | first token, ms (p50, p99) | between tokens, ms (p50, p99) |",
        "|---|---|---:|---:|---:|---:|",
    ]
    for row in rows:
        speed = f"{row['tokens_per_s']:.1f} | {throughputs[row['method']] / row['tokens_per_s']:.2f}x"
        latencies = " | ".join("{:.0f}, {:.0f}".format(*row[name]) for name in ("first_token_ms", "between_tokens_ms"))
        lines.append(f"| {row['server']} | {row['method']} | {speed} | {latencies} |")
    hardware = f"{machine['device']}, {machine['threads']} threads, torch {machine['versions']['torch']}. One run each."
    return "\n".join([*lines, "", " ".join([hardware, *results["notes"]])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", default=shutil.which("llama-server"), help="llama.cpp's server program")
    parser.add_argument("--quick", action="store_true", help="a smoke test with a few tokens; writes no file")
    parser.add_argument("--baseline", choices=BASELINES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline:
        print(json.dumps(BASELINES[arguments.baseline](*json.load(sys.stdin)) | {"version": transformers.__version__}))
        return
    if arguments.llama_server and not shutil.which(arguments.llama_server):
        parser.error(f"--llama-server is {arguments.llama_server!r}, which is not an executable.")

    from fastdecode.bench.harness import describe_machine, save_results

    workload = QUICK if arguments.quick else FULL
    results: Row = {"machine": describe_machine(torch.device("cpu")), "model": MODEL, "workload": workload._asdict()}
    results |= {"sampled": SAMPLED, "contrastive": CONTRASTIVE, "notes": [], "rows": []}
    for row in measure_servers(workload, arguments.llama_server, results["notes"]):
        print(json.dumps(row), file=sys.stderr)
        results["rows"].append(row)
    print(table := format_table(results))
    if not arguments.quick:
        save_results(results, ROOT / "benchmarks/results/serving.json")
        page, start, end = ROOT / "docs/serving.md", "<!-- serving:start -->", "<!-- serving:end -->"
        before, _, rest = page.read_text(encoding="utf-8").partition(start)
        page.write_text(f"{before}{start}\n{table}\n{end}{rest.partition(end)[2]}", encoding="utf-8")


if __name__ == "__main__":
    main()
