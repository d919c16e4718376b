"""Measures structured output: the cost of a constrained step, JSON extraction with drafts, and refusing a schema."""

import itertools
import json
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Annotated, Any

import httpx
import torch
import transformers
import typer

from fastdecode import DecodingParams, Engine
from fastdecode.bench import harness
from fastdecode.bench.server import start_server
from fastdecode.tokenization.prompt_encoder import PromptEncoder

Row = dict[str, Any]

PROPERTIES = {
    "full_name": {"type": "string"},
    "age_in_years": {"type": "integer"},
    "occupation": {"type": "string"},
    "home_city": {"type": "string"},
    "is_married": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}
TEXTS = [
    "Maria Keller, 41, has worked as a civil engineer in Hamburg since she married in 2009.",
    "At 27, Tom Okafor is the youngest chef in Chicago. He is single.",
    "Our neighbour in Lisbon, Ana Sousa, is a retired teacher of 68 who lives with her husband.",
    "Kenji Watanabe of Osaka turned 35 today. The unmarried pilot celebrated with friends.",
    "Dr. Priya Nair is a dentist. She is 52, married, and has lived in Toronto all her life.",
    "The police in Dublin thanked Sean Murphy, a 19-year-old student, who lives alone.",
    "Lucia Romano (44) and her wife moved to Naples, where she works as a journalist.",
    "Omar Haddad, a bachelor of 30 from Cairo, repairs bicycles for a living.",
]
BAD_SCHEMAS = {
    "an unsupported keyword": {"type": "array", "uniqueItems": True},
    "2 MB": {"enum": list(range(300_000))},
    "a chain of 3,000 references": {
        "$ref": "#/$defs/0",
        "$defs": {index: {"$ref": f"#/$defs/{index + 1}"} for index in range(3000)} | {3000: {}},
    },
    "too slow to compile": {"prefixItems": [{"type": "integer", "multipleOf": 99991 - i} for i in range(50)]},
}


def run_requests(engine: Engine, prompts: list[list[int]], params: DecodingParams) -> tuple[list[float], list[int]]:
    """Returns the seconds of each step that only decodes all of `prompts`, and all output tokens."""
    started_ids, durations, token_ids = set(), [], []
    for prompt in prompts:
        engine.add(prompt, params)
    while engine.has_work:
        is_measured, start = len(started_ids) == engine.load.running == len(prompts), time.perf_counter()
        updates = engine.step()
        durations += [time.perf_counter() - start] * is_measured
        started_ids.update(update.request_id for update in updates)
        token_ids += [token_id for update in updates for token_id in update.token_ids]
    return durations, token_ids


def measure_step(engine: Engine, prompts: list[list[int]], batch_size: int, rounds: int) -> Row:
    """The free requests run as many steps as the constrained ones, so their contexts are equally long."""
    prompts, medians = list(itertools.islice(itertools.cycle(prompts), batch_size)), []
    for _ in range(rounds + 1):  # the first round fills the prefix cache
        constrained, _ = run_requests(engine, prompts, DecodingParams(json_schema=SCHEMA, max_new_tokens=32))
        free, _ = run_requests(engine, prompts, DecodingParams(max_new_tokens=len(constrained) + 1, ignore_eos=True))
        medians.append((statistics.median(free), statistics.median(constrained)))
    free_ms, constrained_ms = (round(1e3 * statistics.median(column), 2) for column in zip(*medians[1:], strict=True))
    ratio = round(statistics.median(constrained / free for free, constrained in medians[1:]), 3)
    return {"batch": batch_size, "free_ms": free_ms, "constrained_ms": constrained_ms, "ratio": ratio}


def measure_extraction(engines: dict[str, Engine], prompts: list[list[int]]) -> Row:
    """One request at a time. Each has its own salt, so that it finds no blocks or drafts of an earlier one."""
    seconds, decode_seconds, token_count = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0.0), 0
    for index, prompt in enumerate([prompts[0], *prompts]):  # the first is a warm-up
        params, outputs = DecodingParams(json_schema=SCHEMA, max_new_tokens=96, cache_salt=str(index)), []
        for name, engine in engines.items():
            start = time.perf_counter()
            durations, token_ids = run_requests(engine, [prompt], params)
            seconds[name] += (time.perf_counter() - start) * bool(index)
            decode_seconds[name] += sum(durations) * bool(index)
            outputs.append(token_ids)
        if outputs[0] != outputs[1]:
            raise RuntimeError(f"Speculation changed the tokens of prompt {index}: {outputs}.")
        token_count += len(outputs[0]) * bool(index)
    return {
        "tokens": token_count,
        "tokens_per_pass": round(engines["on"].stats.tokens_per_pass, 2),
        "speedup": round(seconds["off"] / seconds["on"], 2),
        "decode_speedup": round(decode_seconds["off"] / decode_seconds["on"], 2),
    }


def measure_refusals(model: str, device: str) -> list[Row]:
    """Each schema is sent while another request streams. `gap_ms` is the longest pause of that stream meanwhile."""
    command = [sys.executable, "-m", "fastdecode", "serve", model, "--device", device]
    chunk_times, is_done, rows = [], threading.Event(), []
    with start_server(command) as url, httpx.Client(base_url=url, timeout=120, trust_env=False) as client:

        def read_stream() -> None:
            body = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "stream": True}
            with client.stream("POST", "/v1/completions", json=body) as response:
                for _ in itertools.takewhile(lambda _: not is_done.is_set(), response.iter_lines()):
                    chunk_times.append(time.perf_counter())

        (reader := threading.Thread(target=read_stream, daemon=True)).start()
        while len(chunk_times) < 40 and reader.is_alive():
            time.sleep(0.1)
        for name, schema in BAD_SCHEMAS.items():
            content = json.dumps({"prompt": "a", "json_schema": schema}, separators=(",", ":"))
            first, start = len(chunk_times) - 1, time.perf_counter()
            response = client.post("/v1/completions", content=content, headers={"Content-Type": "application/json"})
            milliseconds = round(1e3 * (time.perf_counter() - start))
            time.sleep(0.5)
            gap = max(end - start for start, end in itertools.pairwise([*chunk_times[first:], time.perf_counter()]))
            rows.append(
                {"schema": name, "status": response.status_code, "ms": milliseconds, "gap_ms": round(1e3 * gap)}
            )
        is_done.set()
        reader.join()
    return rows


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    device: str = "cpu",
    rounds: Annotated[int, typer.Option(min=1, help="Of the step measurements.")] = 7,
    quick: Annotated[bool, typer.Option(help="A smoke test with two prompts, which is not saved.")] = False,
    output: Path = Path(__file__).parent / "results" / "structured.json",
) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    loaded_model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").to(device)
    encoder, instruction = PromptEncoder(tokenizer), f"Extract {', '.join(PROPERTIES)} as JSON."
    texts = TEXTS[: 2 if quick else None]
    prompts = [encoder.encode_user_prompt(f"{text}\n\n{instruction}", chat=True) for text in texts]
    engines = {
        name: Engine(loaded_model, tokenizer=tokenizer, speculate=speculate, prefill_chunk=2048)
        for name, speculate in (("off", False), ("on", None))
    }
    results = {"machine": harness.describe_machine(torch.device(device)), "model": model}
    results["step"] = [
        measure_step(engines["off"], prompts, batch_size, 1 if quick else rounds)
        for batch_size in (1, 2 if quick else 16)
    ]
    results["extraction"] = measure_extraction(engines, prompts)
    del engines, loaded_model
    results["refusals"] = measure_refusals(model, device)
    print(json.dumps(results, indent=1))
    if not quick:
        harness.save_results(results, output)


if __name__ == "__main__":
    typer.run(main)
