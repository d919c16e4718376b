"""The worker process of paged_cache.py: `python paged_cache_worker.py CHECKOUT MODEL`.

It imports fastdecode from CHECKOUT, which may be an older version, so it uses only the documented API.
"""

import functools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers


class Worker:
    def __init__(self, checkout: Path, model_name: str) -> None:
        sys.path[:0] = [str(checkout), str(checkout / "kernels")]
        import fastdecode

        if not Path(fastdecode.__file__).is_relative_to(checkout):
            raise ValueError(f"{checkout} has no fastdecode package; {fastdecode.__file__} was imported instead.")
        self.api = fastdecode
        self.options = {"speculate": False} if hasattr(fastdecode, "warm_drafts") else {}  # the outputs loop
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")

    def wait_until_ready(self) -> None:
        """Responds once the model is loaded, so that loading does not overlap with the other worker's timings."""

    @functools.cached_property
    def decoder(self) -> Any:
        return self.api.Decoder(self.model, **self.options)

    def build_engine(self) -> Any:
        """A warmed-up engine with the default options, and with no prompt of the benchmark in its cache."""
        engine = self.api.Engine(self.model, **self.options)
        engine.add([3, 4, 5], self.build_params(2))
        while engine.has_work:
            engine.step()
        return engine

    def build_params(self, output_length: int) -> Any:
        return self.api.DecodingParams(max_new_tokens=output_length, ignore_eos=True)

    def measure_mix(self, prompts: list[list[int]], output_length: int) -> dict[str, Any]:
        """All requests arrive at once. The cache ratio is averaged over steps, weighted by the tokens held."""
        config, engine = self.model.config, self.build_engine()
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_head_count = getattr(config, "num_key_value_heads", config.num_attention_heads)
        bytes_per_token = 2 * config.num_hidden_layers * kv_head_count * head_dim * self.model.dtype.itemsize
        start = time.perf_counter()
        sequences = {engine.add(prompt, self.build_params(output_length)): list(prompt) for prompt in prompts}
        decoding_ids, samples, peak_bytes = set(), [], 0
        while engine.has_work:
            for update in engine.step():
                sequences[update.request_id] += update.token_ids
                if update.error:
                    raise RuntimeError(update.error)
                if update.finish_reason:
                    decoding_ids.discard(update.request_id)
                elif update.token_ids:
                    decoding_ids.add(update.request_id)
            load = engine.load
            peak_bytes = max(peak_bytes, load.cache_bytes)
            if decoding_ids and load.running == len(decoding_ids):  # the API doesn't report a partial prefill's length
                samples.append((load.cache_bytes, bytes_per_token * sum(len(sequences[i]) for i in decoding_ids)))
        seconds = time.perf_counter() - start
        used_bytes, held_bytes = map(sum, zip(*samples, strict=True))
        return {
            "seconds": round(seconds, 3),
            "tokens_per_s": round(len(prompts) * output_length / seconds, 1),
            "cache_ratio": round(used_bytes / held_bytes, 3),
            "sampled_steps": len(samples),
            "peak_cache_mb": round(peak_bytes / 2**20, 1),
            "total_kv_mb": round(bytes_per_token * sum(map(len, sequences.values())) / 2**20, 1),
            "output_ids": [sequence[-output_length:] for sequence in sequences.values()],
        }

    def measure_prefix(self, prompts: list[list[int]]) -> dict[str, Any]:
        """The time to the first token of two consecutive requests that share a prefix."""
        engine, latencies, output_ids = self.build_engine(), [], []
        for prompt in prompts:
            start = time.perf_counter()
            engine.add(prompt, self.build_params(1))
            while engine.has_work:
                output_ids += [update.token_ids for update in engine.step() if update.token_ids]
            latencies.append(round(1e3 * (time.perf_counter() - start), 1))
        return {"cold_ms": latencies[0], "warm_ms": latencies[1], "output_ids": output_ids}

    def measure_generate(self, interface: str, prompts: list[list[int]], settings: dict[str, Any]) -> dict[str, Any]:
        generate = self.decoder.generate if interface == "Decoder" else functools.partial(self.api.generate, self.model)
        input_ids, output_length = torch.tensor(prompts), settings["max_new_tokens"]
        torch.manual_seed(0)
        start = time.perf_counter()
        output = generate(input_ids, attention_mask=torch.ones_like(input_ids), pad_token_id=0, **settings)
        ms_per_token = round(1e3 * (time.perf_counter() - start) / output_length, 2)
        return {"ms_per_token": ms_per_token, "output_ids": output[:, -output_length:].tolist()}


if __name__ == "__main__":
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # output from libraries must not mix with the responses
    worker = Worker(Path(sys.argv[1]), sys.argv[2])
    for line in sys.stdin:
        method_name, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method_name)(*arguments)), file=responses, flush=True)
