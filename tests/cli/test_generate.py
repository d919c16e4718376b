import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

import fastdecode
from fastdecode.cli import main
from fastdecode.tokenization.text_stream import TextStream
from tests import reference, tiny


@pytest.fixture(scope="module")
def hub_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = tiny.build_model("llama", vocab_size=len(tokenizer))
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory), model, tokenizer


@pytest.fixture
def run_generate(hub_checkpoint, monkeypatch, capsys):
    def run_generate(*arguments):
        common = ["--model", hub_checkpoint[0], "--device", "cpu", "--max-new-tokens", "6"]
        monkeypatch.setattr(sys, "argv", ["fastdecode", "generate", *common, *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_generate


def test_the_default_is_contrastive_search(hub_checkpoint, run_generate):
    _, model, tokenizer = hub_checkpoint
    tokens = reference.run_batch_search(model, tokenizer("Once [b]upon", return_tensors="pt"), 6)[0][0]
    code, out, err = run_generate("Once [b]upon")
    assert (code, out) == (0, f"Once [b]upon{tokenizer.decode(tokens)}\n")
    assert "6 tokens in" in err


def test_chat_applies_the_template(hub_checkpoint, run_generate):
    _, model, tokenizer = hub_checkpoint
    messages = [{"role": "user", "content": "Hi"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert (
        run_generate("Hi", "--chat")[1] == tokenizer.decode(reference.run_batch_search(model, inputs, 6)[0][0]) + "\n"
    )


@pytest.mark.parametrize("settings", [{"top_p": 0.9}, {"typical_p": 0.2, "epsilon_cutoff": 1e-5, "eta_cutoff": 0.9}])
def test_a_sampling_flag_samples_as_transformers_does(hub_checkpoint, run_generate, settings):
    _, model, tokenizer = hub_checkpoint
    torch.manual_seed(5)
    ids = model.generate(**tokenizer("Hi", return_tensors="pt"), do_sample=True, top_k=0, max_new_tokens=6, **settings)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert run_generate("Hi", *flags, "--seed", "5")[1] == tokenizer.decode(ids[0]) + "\n"


def test_filter_and_repeat_flags_apply_to_a_file_of_prompts(hub_checkpoint, run_generate, tmp_path):
    _, model, tokenizer = hub_checkpoint
    (path := tmp_path / "prompts.txt").write_text("Hi\n")
    settings = {"top_n_sigma": 0.5, "typical_p": 0.5, "dry_multiplier": 0.8, "no_repeat_ngram_size": 1, "seed": 5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    generation = json.loads(run_generate("--input", str(path), *flags)[1])["generation"]
    params = fastdecode.DecodingParams(do_sample=True, max_new_tokens=6, **settings)
    assert generation["text"] == fastdecode.LLM(model, tokenizer).generate(["Hi"], params)[0].outputs[0].text
    assert generation["settings"].items() >= settings.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "prompt is empty"),
        (["Hi", "--top-p", "95"], "top_p must be in (0, 1], got 95"),
        (["Hi", "--penalty-alpha", "-1"], "penalty_alpha must be"),
        (["Hi", "--penalty-alpha", "0.6", "--temperature", "2"], "Remove one"),
        (["Hi " * 700], "context of 640"),
        (["Hi", "--device", "abacus"], "'abacus'"),
        (["Hi", "--model", "./no/such/directory"], "'./no/such/directory'"),
    ],
)
def test_invalid_input_gives_a_one_line_error(run_generate, arguments, message):
    code, out, err = run_generate(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_version_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fastdecode", "--version"])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert (exit_info.value.code, capsys.readouterr().out) == (0, f"fastdecode {fastdecode.__version__}\n")


def test_help_loads_no_heavy_library():
    program = "import sys, fastdecode.cli; print({'torch', 'transformers', 'numpy', 'fastapi'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google/flan-t5-small"])
def test_streamed_deltas_concatenate_to_the_decoded_text(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt, ids = (tokenizer(text, add_special_tokens=False).input_ids for text in ("Say", " a word, 안녕 🙂 , ok"))
    for end in range(len(ids) + 1):
        stream = TextStream(tokenizer, prompt)
        deltas = [stream.decode_tokens([token]) for token in ids[:end]]
        assert "\ufffd" not in "".join(deltas)
        expected = tokenizer.backend_tokenizer.decode(prompt + ids[:end])
        assert "Say" + "".join(deltas) + stream.flush_text() == expected
