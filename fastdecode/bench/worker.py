"""An implementation in a subprocess, which reads one JSON request per line and writes one response per line.

transformers 4.55.4 needs another environment, and CTranslate2 loads a second OpenMP runtime.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from fastdecode.bench.measurement import Measurement, TokenCallback, measure_call, measure_generate
from fastdecode.bench.model_source import ModelSource

Implementation = Callable[[list[list[int]], dict[str, Any]], Measurement]  # prompts and the arguments of `generate`

# Appended, not prepended: the directory that contains fastdecode may contain another version of transformers.
_WORKER_SCRIPT = (
    f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); from {__name__} import run_worker; run_worker()"
)


class WorkerProcess:
    """The client of a subprocess that speaks JSON Lines on stdin and stdout."""

    def __init__(self, name: str, command: list[str]) -> None:
        self.name, self.log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115 - closed by `close`
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, text=True
        )

    def send_request(self, request: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if response := self.process.stdout.readline():
            time.sleep(0.25)  # the worker's OpenMP threads spin before they sleep
            return json.loads(response)
        self.process.wait()
        self.log.seek(0)
        last_line = (self.log.read().strip().splitlines() or [f"exit code {self.process.returncode}"])[-1]
        raise ChildProcessError(f"The worker process for {self.name} failed: {last_line}")

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.log.close()


class SubprocessImplementation(WorkerProcess):
    """The worker starts at once, and loads its model at the first call."""

    def __init__(self, python: str, name: str, source: ModelSource) -> None:
        super().__init__(name, [python, "-c", _WORKER_SCRIPT])
        self._source, self._is_loaded = source, False

    def __call__(self, prompts: list[list[int]], settings: dict[str, Any]) -> Measurement:
        if not self._is_loaded:
            self.send_request([self.name, self._source, torch.get_num_threads()])
            self._is_loaded = True
        return Measurement(*self.send_request([prompts, settings]))


def _load_transformers(source: ModelSource) -> tuple[str, Implementation]:
    model = source.load_model()
    return transformers.__version__, functools.partial(measure_generate, model.generate, model.device)


def _load_ctranslate2(source: ModelSource) -> tuple[str, Implementation]:
    import ctranslate2

    tokenizer, device = transformers.AutoTokenizer.from_pretrained(source.name), torch.device(source.device)
    with tempfile.TemporaryDirectory() as directory:
        converter = ctranslate2.converters.TransformersConverter(source.name)
        converter.convert(directory, quantization=source.dtype, force=True)
        generator = ctranslate2.Generator(
            directory, device.type, compute_type=source.dtype, intra_threads=torch.get_num_threads()
        )

    def measure_batch(prompts: list[list[int]], settings: dict[str, Any]) -> Measurement:
        prompt_tokens = [tokenizer.convert_ids_to_tokens(row) for row in prompts]

        def run_generate(on_token: TokenCallback) -> list[list[int]]:
            results = generator.generate_batch(
                prompt_tokens,
                beam_size=settings["num_beams"],
                min_length=settings["min_new_tokens"],
                max_length=settings["max_new_tokens"],
                sampling_topk=settings["top_k"] if settings["do_sample"] else 1,
                sampling_topp=settings.get("top_p", 1.0),
                include_prompt_in_result=False,
                callback=(lambda _: on_token()) if settings["num_beams"] == 1 else None,
            )
            return [result.sequences_ids[0] for result in results]

        return measure_call(run_generate, device)

    return ctranslate2.__version__, measure_batch


def run_worker() -> None:
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # output from libraries must not mix with the responses
    name, source, thread_count = json.loads(input())
    torch.set_num_threads(thread_count)
    version, implementation = (_load_ctranslate2 if name == "ctranslate2" else _load_transformers)(ModelSource(*source))
    print(json.dumps(version), file=responses, flush=True)
    for line in sys.stdin:
        print(json.dumps(implementation(*json.loads(line))), file=responses, flush=True)
