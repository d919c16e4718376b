"""Tiny checkpoints with tokenizers, and server processes. Nothing is downloaded."""

import functools
import os
import re
import subprocess
import sys
import time

import httpx
import openai
import torch
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests import tiny

API_KEY, MODEL_NAME, CONTEXT_LENGTH, EOS = "secret-key", "tiny", 8192, 0
NAN_TOKEN_ID = 1099  # the last id of a vocabulary that is padded beyond the tokenizer's
_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}"
    "{% endif %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@functools.cache
def build_tokenizer():
    """A byte-level tokenizer that splits every non-ASCII character into several tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["the quick brown fox jumps over the lazy dog and then sleeps in the sun"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=_TEMPLATE)


@functools.cache
def build_text_model():
    """Never generates an id that the tokenizer lacks. NAN_TOKEN_ID in a prompt makes the logits NaN."""
    model = tiny.build_model("phi", vocab_size=NAN_TOKEN_ID + 1, max_position_embeddings=CONTEXT_LENGTH)
    model.lm_head.bias.data[len(build_tokenizer()) :] = -1000
    model.get_input_embeddings().weight.data[NAN_TOKEN_ID] = torch.nan
    model.generation_config.eos_token_id = EOS
    return model


def save_text_model(model_directory):
    build_text_model().save_pretrained(model_directory)
    build_tokenizer().save_pretrained(model_directory)
    return str(model_directory)


def generate_greedy_text(prompt, token_count, **settings):
    """The reference output, from transformers."""
    ids = torch.tensor([build_tokenizer()(prompt)["input_ids"]])
    output = build_text_model().generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=token_count, **settings
    )
    return build_tokenizer().decode(output[0, ids.shape[1] :], skip_special_tokens=True)


SENTENCEPIECE_DEFAULTS = {"temperature": 0.6, "top_p": 0.9, "top_k": 12, "min_p": 0.1, "repetition_penalty": 1.8}
_SENTENCEPIECE_TEMPLATE = (
    "<s>{{ reasoning_effort }}{{ verbosity }}{{ style }}{{ tools[0].function.name if tools }}"
    "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}</s>{% endfor %}"
)


@functools.cache
def build_sentencepiece_tokenizer():
    """Like Llama 2's: it adds a BOS token and a prefix space, and falls back to bytes."""
    tokens = ["<s>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz", "▁t", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "t")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=_SENTENCEPIECE_TEMPLATE
    )


@functools.cache
def build_sentencepiece_model():
    """Its generation config has sampling defaults, and an EOS token ("z") that differs from the tokenizer's."""
    tokenizer = build_sentencepiece_tokenizer()
    model = tiny.build_model("phi", vocab_size=len(tokenizer), max_position_embeddings=256)
    eos_token_id = tokenizer.convert_tokens_to_ids("z")
    model.generation_config.update(do_sample=True, eos_token_id=eos_token_id, **SENTENCEPIECE_DEFAULTS)
    return model


def assert_error(response, status, message, param, code):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and message in error["message"]
    assert (response.status_code, error["param"], error["code"]) == (status, param, code)


def wait_until(condition, timeout=240):
    """Polls `condition` and returns its first true value. `timeout` only prevents a failing test from hanging."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} seconds"
        time.sleep(0.02)
    return result


class Server:
    """`fastdecode serve` on a free loopback port."""

    def __init__(self, model_directory, log_directory, *flags):
        self.log = log_directory / "server.log"
        command = [
            sys.executable,
            "-m",
            "fastdecode",
            "serve",
            model_directory,
            "--port",
            "0",
            "--served-model-name",
            MODEL_NAME,
        ]
        limits = ["--api-key", API_KEY, "--max-batch", "4", "--max-queue", "4", "--max-body-bytes", "100000"]
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *limits, "--device", "cpu", *flags],
                stdout=log,
                stderr=log,
                env=environment | {"OMP_NUM_THREADS": "1"},
            )

    def __enter__(self):
        try:
            self.url = wait_until(self._read_url)
        except BaseException:
            self.__exit__()
            raise
        headers = {"Authorization": f"Bearer {API_KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=API_KEY, max_retries=0)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(90)
        finally:
            self.process.kill()

    def _read_url(self):
        assert self.process.poll() is None, self.log.read_text()
        return (match := re.search(r"Serving \S+ at (http://\S+)/v1", self.log.read_text())) and match[1]

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == f"fastdecode_{name}" and s.labels == labels)
