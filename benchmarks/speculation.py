"""Speculation on Spec-Bench's questions, by category: the tables of docs/speculation.md.

    python benchmarks/speculation.py QUESTIONS.jsonl [--part PART] [--llama-server PATH] [--quick]

Each line of QUESTIONS.jsonl has `category` and `turns` (github.com/hemingkx/Spec-Bench). The first questions of each
category are measured; the drafter's weights were fitted on the 11th to 20th. No question is run twice on one table,
and an output that loops is left out. The warm rows need `fastdecode warm MODEL`.
"""

import argparse
import collections
import contextlib
import functools
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).parents[1]
sys.path[0] = str(ROOT)

import httpx  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

import fastdecode  # noqa: E402
from benchmarks import publish, serving  # noqa: E402
from fastdecode.bench import harness  # noqa: E402
from fastdecode.bench.measurement import add_token_callback, measure_call  # noqa: E402
from fastdecode.bench.model_source import ModelSource  # noqa: E402
from fastdecode.bench.server import start_server  # noqa: E402
from fastdecode.bench.worker import SubprocessImplementation  # noqa: E402
from fastdecode.runtime import speculators  # noqa: E402
from fastdecode.speculative.drafter import NgramDrafter  # noqa: E402
from fastdecode.speculative.ngram_table import NgramTable  # noqa: E402

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
# By part: the questions of each category, and the most output tokens.
PARTS = {
    "passes/135M": (6, 256),
    "passes/360M": (2, 256),
    "greedy/135M": (4, 160),
    "greedy/360M": (1, 128),
    "sampling/135M": (3, 128),
    "overhead/135M": (1, 128),
}
GREEDY, SAMPLING = {"do_sample": False}, {"do_sample": True, "temperature": 0.7, "top_k": 50}
PLAIN = "no speculation"
_LOOP_LENGTH, _MAX_REPEAT_FRACTION = 12, 0.1  # an output loops if more of its runs of this length are repeats

Row = dict[str, Any]
Implementation = Callable[[list[int], Row], Row]  # a prompt and arguments -> token_ids, and the figures of the run


def read_prompts(path: Path, tokenizer: Any, count: int) -> list[tuple[str, list[int]]]:
    """The categories take turns, so a table that is kept between prompts has seen all of them equally."""
    prompts = collections.defaultdict(list)
    for row in map(json.loads, filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n"))):
        messages = [{"role": "user", "content": row["turns"][0]}]
        prompts[row["category"]].append(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    return [(category, rows[index]) for index in range(count) for category, rows in prompts.items()]


def is_looping(token_ids: list[int]) -> bool:
    runs = collections.Counter(zip(*(token_ids[start:] for start in range(_LOOP_LENGTH)), strict=False))
    return runs.total() - len(runs) > _MAX_REPEAT_FRACTION * runs.total()


def time_generate(generate: Callable[..., Any], prompt: list[int], settings: Row) -> Row:
    def run_generate(on_token: Callable[[], None]) -> list[list[int]]:
        arguments = add_token_callback(settings, on_token) | {"attention_mask": torch.ones(1, len(prompt)).long()}
        return generate(torch.tensor([prompt]), **arguments)[:, len(prompt) :].tolist()

    seconds, first_token_seconds, _, (token_ids,) = measure_call(run_generate, torch.device("cpu"))
    return {"token_ids": token_ids, "seconds": seconds, "decode_seconds": seconds - first_token_seconds}


class Variant:
    """One `Decoder` serves all variants, each with its own tables."""

    def __init__(self, decoder: Any, speculate: Any, is_warm: bool = False, keeps_table: bool = True) -> None:
        self._decoder, self._speculate, self._table = (
            decoder,
            speculate,
            NgramTable.create_empty() if keeps_table else None,
        )
        self._warm_table = speculators.load_warm_table(decoder.loaded_model.model.config) if is_warm else None
        if is_warm and self._warm_table is None:
            raise SystemExit(f"Run `fastdecode warm {decoder.loaded_model.model.name_or_path}` first.")

    def __call__(self, prompt: list[int], settings: Row) -> Row:
        self._decoder._speculation.recycled_table, stats = self._table, self._decoder.stats
        initial_count = stats.decode_pass_count
        with mock.patch.object(speculators, "load_warm_table", lambda _: self._warm_table):
            row = time_generate(self._decoder.generate, prompt, settings | {"speculate": self._speculate})
        return row | {"pass_count": stats.decode_pass_count - initial_count or len(row["token_ids"]) - 1}


def create_variants(decoder: Any, speculate: Any) -> dict[str, Implementation]:
    return {
        "empty": Variant(decoder, speculate, keeps_table=False),
        "cold": Variant(decoder, speculate),
        "warm": Variant(decoder, speculate, is_warm=True),
    }


def time_ctranslate2(worker: SubprocessImplementation, eos_token_id: int, prompt: list[int], settings: Row) -> Row:
    seconds, first_token_seconds, _, (token_ids,) = worker([prompt], settings | {"min_new_tokens": 0})
    token_ids = [*token_ids, eos_token_id][: settings["max_new_tokens"]]  # it omits the EOS
    return {"token_ids": token_ids, "seconds": seconds, "decode_seconds": seconds - first_token_seconds}


def time_llama_cpp(url: str, prompt: list[int], settings: Row) -> Row:
    body = {"prompt": prompt, "n_predict": settings["max_new_tokens"], "temperature": 0, "cache_prompt": False}
    response = httpx.post(
        f"{url}/completion", json=body | {"return_tokens": True}, timeout=None, trust_env=False
    ).json()
    prefill_ms, decode_ms = (response["timings"][name] for name in ("prompt_ms", "predicted_ms"))
    time.sleep(0.25)  # its threads spin before they sleep
    return {
        "token_ids": response["tokens"],
        "seconds": (prefill_ms + decode_ms) / 1e3,
        "decode_seconds": decode_ms / 1e3,
    }


@contextlib.contextmanager
def start_peers(model: Any, tokenizer: Any, llama_server: str | None) -> Iterator[dict[str, Implementation]]:
    with contextlib.ExitStack() as stack:
        source = ModelSource(model.name_or_path, "float32", "cpu")
        worker = stack.enter_context(
            contextlib.closing(SubprocessImplementation(sys.executable, "ctranslate2", source))
        )
        prompt_lookup = functools.partial(model.generate, prompt_lookup_num_tokens=10)
        peers = {
            "CTranslate2": functools.partial(time_ctranslate2, worker, tokenizer.eos_token_id),
            "transformers, prompt lookup": functools.partial(time_generate, prompt_lookup),
        }
        if llama_server is not None:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
            serving.write_gguf(path, model, tokenizer)
            command = [
                llama_server,
                "--model",
                path,
                "--parallel",
                1,
                "--ctx-size",
                4096,
                "--offline",
                "--cache-ram",
                0,
            ]
            for name, draft_type in ("llama.cpp", "none"), ("llama.cpp, n-gram drafts", "ngram-simple"):
                url = stack.enter_context(
                    start_server([*command, "--threads", torch.get_num_threads(), "--spec-type", draft_type])
                )
                peers[name] = functools.partial(time_llama_cpp, url)
        yield peers


def run_prompts(
    implementations: dict[str, Implementation], prompts: list[tuple[str, list[int]]], settings: Row
) -> Iterator[Row]:
    """The implementations take turns on each prompt. The first one's tokens are the reference."""
    for implementation in implementations.values():
        implementation([1, 100, 200, 300], settings | {"max_new_tokens": 10})
    for category, prompt in prompts:
        expected = None
        for name, implementation in implementations.items():
            token_ids = (row := implementation(prompt, settings)).pop("token_ids")
            if is_looping(expected := expected or token_ids):
                yield {"category": category, "is_looping": True}
                break
            labels = {"category": category, "implementation": name, "is_same": token_ids == expected}
            yield labels | {"token_count": len(token_ids) - 1} | {key: round(value, 4) for key, value in row.items()}


def generate_with_random_drafts(variant: Implementation, prompt: list[int], settings: Row) -> Row:
    """The drafter does all of its work and claims its usual probabilities, but its tokens are replaced."""
    generate_nodes, rng = NgramDrafter.generate_nodes, random.Random(0)

    def generate_random_nodes(drafter: NgramDrafter, *arguments: Any) -> Iterator[Any]:
        return (
            node._replace(token_id=rng.randrange(drafter.vocab_size)) for node in generate_nodes(drafter, *arguments)
        )

    with mock.patch.object(NgramDrafter, "generate_nodes", generate_random_nodes):
        return variant(prompt, settings)


def time_full_batch(model: Any, prompts: list[list[int]], step_count: int) -> Iterator[Row]:
    """Two engines take turns at each step."""
    engines = {PLAIN: fastdecode.Engine(model, speculate=False), "default": fastdecode.Engine(model)}
    seconds = dict.fromkeys(engines, 0.0)
    for engine in engines.values():
        for index in range(64):
            engine.add(prompts[index % len(prompts)][: 8 + index // 4], fastdecode.DecodingParams(ignore_eos=True))
        while engine.load.waiting:
            engine.step()
        engine.step()
    for _ in range(step_count):
        for name, engine in engines.items():
            seconds[name] += harness.measure_min_seconds(engine.step, torch.device("cpu"), 1)
    for name, total in seconds.items():
        yield {"category": "batch 64", "implementation": name, "token_count": 64 * step_count, "decode_seconds": total}


def run_part(part: str, arguments: argparse.Namespace) -> Iterator[Row]:
    (kind, size), (count, max_new_tokens) = part.split("/"), (1, 12) if arguments.quick else PARTS[part]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[size], dtype="float32")
    tokenizer, decoder = transformers.AutoTokenizer.from_pretrained(MODELS[size]), fastdecode.Decoder(model)
    prompts = read_prompts(arguments.questions, tokenizer, count)[: 2 if arguments.quick else None]
    settings = {"max_new_tokens": max_new_tokens, "num_beams": 1} | (SAMPLING if kind == "sampling" else GREEDY)
    plain: dict[str, Implementation] = {PLAIN: Variant(decoder, False)}
    if kind == "passes":
        yield from run_prompts(create_variants(decoder, 16), prompts, settings)
    elif kind == "overhead":
        wrong = functools.partial(generate_with_random_drafts, Variant(decoder, None, is_warm=True))
        for row in run_prompts(plain | {"default": wrong}, prompts * 3, settings):
            yield row | {"category": "random drafts"}
        yield from time_full_batch(model, [prompt for _, prompt in prompts], max_new_tokens // 3)
    else:
        peers = (
            start_peers(model, tokenizer, arguments.llama_server) if kind == "greedy" else contextlib.nullcontext({})
        )
        with peers as peer_implementations:
            yield from run_prompts(plain | create_variants(decoder, None) | peer_implementations, prompts, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--part", action="append", choices=PARTS, help="repeatable. Default: all")
    parser.add_argument("--llama-server", default=shutil.which("llama-server"), help="llama.cpp's server program")
    parser.add_argument("--quick", action="store_true", help="a smoke test with a few tokens; writes no file")
    arguments, results = parser.parse_args(), {}
    for part in arguments.part or PARTS:
        rows = list(run_part(part, arguments))
        if not arguments.quick:
            results = publish.load_results("speculation.json") or {}
        results |= {"machine": harness.describe_machine(torch.device("cpu")), part: rows}
        if not arguments.quick:
            harness.save_results(results, publish.RESULTS_DIRECTORY / "speculation.json")
    print(*publish.build_speculation_tables(results).values(), sep="\n\n")


if __name__ == "__main__":
    main()
