import base64
import io
import json
import sys
from html.parser import HTMLParser

import pytest
import torch
from matplotlib.image import imread

import fastdecode
from fastdecode import metrics
from tests import reference, tiny
from tests.tiny_text import build_ascii_tokenizer, build_byte_tokenizer, build_scripted_model, run_cli, save_checkpoint

TOKENIZER = build_ascii_tokenizer()
MARKUP = "<script>alert(1)</script> [bold]x[/] :smile: $\\frac$ \x1b[2J &amp;"
LOOP = " so it goes on" * 3


@pytest.fixture(scope="module")
def markup_checkpoint(tmp_path_factory):
    tokenizer = build_byte_tokenizer()
    return save_checkpoint(
        tmp_path_factory.mktemp("markup"), build_scripted_model(tokenizer, f"<i>{MARKUP}{LOOP}"), tokenizer
    )


def run_comparison(checkpoint, *arguments):
    result = run_cli("compare", "--model", checkpoint, "--max-new-tokens", 12, "--json", *arguments)
    assert result.code == 0, result.err
    return {method["method"]: method for method in json.loads(result.out)["methods"]}


def decode_tokens(ids):
    return TOKENIZER.decode(ids, skip_special_tokens=True)


def test_each_method_matches_its_reference(model, checkpoint):
    results = run_comparison(checkpoint, "Hello", "--seed", 3)
    inputs = TOKENIZER("Hello", return_tensors="pt")
    for label, settings in {
        "greedy": {},
        "beam 4": {"num_beams": 4},
        "top-k 50": {"do_sample": True, "top_k": 50},
        "nucleus 0.95": {"do_sample": True, "top_k": 0, "top_p": 0.95},
        "typical 0.95": {"do_sample": True, "top_k": 0, "typical_p": 0.95},
    }.items():
        torch.manual_seed(3)
        assert results.pop(label)["texts"] == [
            decode_tokens(model.generate(**inputs, max_new_tokens=12, **settings)[0, 5:])
        ]
    (search,) = results.values()
    assert search["texts"] == [decode_tokens(reference.run_batch_search(model, inputs, 12, k=5)[0][0])]
    assert search["tokens"] == [12]
    assert search["coherence"] == pytest.approx(metrics.coherence(model, TOKENIZER, ["Hello"], search["texts"]))


def test_generation_config_affects_no_method(checkpoint, tmp_path):
    model = tiny.build_model("llama")
    model.generation_config.update(do_sample=True, temperature=0.1, top_k=2, repetition_penalty=9.0, num_beams=2)
    plain, configured = (
        run_comparison(path, "Hello").values() for path in (checkpoint, save_checkpoint(tmp_path, model))
    )
    assert [method["texts"] for method in plain] == [method["texts"] for method in configured]


def test_a_sweep_runs_every_alpha_and_k(model, checkpoint):
    results = run_comparison(
        checkpoint, "Hi", "--methods", "contrastive", "--penalty-alpha", "0.2,0.9", "--top-k", 2, "--top-k", 7
    )
    inputs = TOKENIZER("Hi", return_tensors="pt")
    assert {label: method["texts"][0] for label, method in results.items()} == {
        f"contrastive k {k}, alpha {alpha}": decode_tokens(
            reference.run_batch_search(model, inputs, 12, k=k, alpha=alpha)[0][0]
        )
        for k in (2, 7)
        for alpha in (0.2, 0.9)
    }


@pytest.mark.parametrize("seq2seq", [False, True])
def test_batched_prompts_match_individual_runs(seq2seq, checkpoint, tmp_path):
    checkpoint = save_checkpoint(tmp_path, tiny.build_model("t5", True)) if seq2seq else checkpoint
    prompts, flags = ["One", "A longer one", "Three"], ("--methods", "greedy,contrastive")
    (path := tmp_path / "prompts.txt").write_text("\r\n\r\n".join(prompts), "utf-8-sig")
    batched = run_comparison(checkpoint, "--input", path, "--batch-size", 2, "--report", tmp_path / "out.html", *flags)
    individual = [run_comparison(checkpoint, prompt, *flags) for prompt in prompts]
    for label, method in batched.items():
        assert method["texts"] == [results[label]["texts"][0] for results in individual]


def test_another_model_can_judge(checkpoint, tmp_path):
    judge = tiny.build_model("gpt2")
    results = run_comparison(checkpoint, "Hello", "--methods", "greedy", "--judge", save_checkpoint(tmp_path, judge))[
        "greedy"
    ]
    assert results["coherence"] == pytest.approx(metrics.coherence(judge, TOKENIZER, ["Hello"], results["texts"]))


def test_chat_prompts_go_through_the_template(model, tmp_path):
    tokenizer = build_ascii_tokenizer()
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    checkpoint = save_checkpoint(tmp_path, model, tokenizer)
    chat, plain = (
        run_comparison(checkpoint, *arguments, "--methods", "greedy") for arguments in (["Hi", "--chat"], ["Q: Hi A:"])
    )
    assert chat["greedy"]["texts"] == plain["greedy"]["texts"]
    assert chat["greedy"]["coherence"] == pytest.approx(plain["greedy"]["coherence"])


def test_an_empty_output_has_no_coherence(tmp_path):
    results = run_comparison(
        save_checkpoint(tmp_path, build_scripted_model(TOKENIZER, "Hi")), "Hi", "--methods", "greedy"
    )["greedy"]
    assert (results["texts"], results["tokens"], results["coherence"]) == ([""], [1], None)


def test_tables_escape_markup_and_control_characters(markup_checkpoint, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    out = run_cli("compare", "<i>", "--model", markup_checkpoint, "--methods", "greedy").out
    assert MARKUP.replace("\x1b", "\\x1b") + LOOP in out
    assert f" {metrics.diversity([MARKUP + LOOP]):.1f} " in out


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and data.strip():
            self.text.setdefault(self.tags[-1][0], []).append(data)


def test_the_report_is_self_contained_and_escapes_text(markup_checkpoint, tmp_path):
    run_cli(
        "compare", "<i>", "--model", markup_checkpoint, "--methods", "greedy,top-k", "--report", tmp_path / "out.html"
    )
    page = ReportParser(tmp_path / "out.html")
    assert not {"script", "i", "link", "a"} & {tag for tag, _ in page.tags}
    assert page.text["blockquote"] == ["<i>"]
    assert page.text["p"].count(MARKUP.replace("\x1b", "\\x1b") + " so it goes on ") == 2
    assert page.text["mark"].count("so it goes on so it goes on") == 2
    (source,) = (attributes["src"] for _, attributes in page.tags if "src" in attributes)
    assert imread(io.BytesIO(base64.b64decode(source.removeprefix("data:image/png;base64,")))).ndim == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a PROMPT"),
        (["Hi", "--input", "prompts.txt"], "either a PROMPT"),
        (["--input", "missing.txt"], "missing.txt"),
        (["--input", "empty.txt"], "has no prompts"),
        (["--input", "bad.jsonl"], "line 2"),
        (["--input", "long.txt"], "line 2 has 700 tokens"),
        ([""], "empty"),
        (["Hi", "--methods", "magic"], "'magic'"),
        (["Hi", "--top-k", "4.5"], "--top-k"),
        (["Hi", "--penalty-alpha", "0.6,-1"], "-1"),
        (["Hi", "--methods", "greedy", "--standardize"], "--standardize"),
        (["Hi", "--methods", "top-k", "--top-k", "9"], "--top-k is for contrastive"),
        (["Hi", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["Hi", "--report", "missing/out.html"], "--report"),
    ],
)
def test_invalid_input_is_reported_before_generation(arguments, message, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"empty.txt": "\n", "bad.jsonl": '{"prompt": "a"}\n{', "long.txt": "a\n" + "b" * 700}.items():
        (tmp_path / name).write_text(text)
    result = run_cli("compare", "--model", checkpoint, *arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_report_without_matplotlib_gives_the_install_command(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert (
        "pip install matplotlib"
        in run_cli("compare", "Hi", "--model", checkpoint, "--report", tmp_path / "out.html").err
    )


@pytest.fixture(scope="module")
def anisotropic(tmp_path_factory):
    model = tiny.build_model("gpt2")
    model.transformer.ln_f.bias.data[0] = 30
    return model, save_checkpoint(tmp_path_factory.mktemp("anisotropic"), model)


@pytest.mark.parametrize("command", ["generate", "compare"])
def test_only_unstandardized_search_on_an_anisotropic_model_prints_the_note(command, anisotropic, checkpoint):
    def has_note(path, *flags):
        return "Add --standardize" in run_cli(command, "Hi", "--model", path, "--max-new-tokens", 2, *flags).err

    assert has_note(anisotropic[1])
    assert not has_note(anisotropic[1], "--standardize")
    assert not has_note(anisotropic[1], *(["--do-sample"] if command == "generate" else ["--methods", "greedy"]))
    assert not has_note(checkpoint)


def test_standardize_searches_with_calibrated_states(anisotropic):
    model, checkpoint = anisotropic
    settings = {"penalty_alpha": 0.6, "top_k": 5, "max_new_tokens": 12, "hidden_stats": fastdecode.calibrate(model)}
    expected = decode_tokens(fastdecode.generate(model, **TOKENIZER("Hi", return_tensors="pt"), **settings)[0, 2:])
    plain, standardised = run_comparison(checkpoint, "Hi", "--methods", "contrastive", "--standardize").values()
    assert plain["texts"] != standardised["texts"] == [expected]
    result = run_cli("generate", "Hi", "--model", checkpoint, "--top-k", 5, "--max-new-tokens", 12, "--standardize")
    assert result.out == f"Hi{expected}\n"


def test_sample_steps_takes_the_sampling_flags(model, checkpoint):
    settings = {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 12, "sample_steps": 3, "top_p": 0.5}
    torch.manual_seed(1)
    expected = decode_tokens(fastdecode.generate(model, **TOKENIZER("Hi", return_tensors="pt"), **settings)[0])
    flags = "--max-new-tokens", 12, "--sample-steps", 3, "--top-p", 0.5, "--seed", 1
    assert run_cli("generate", "Hi", "--model", checkpoint, *flags).out == f"{expected}\n"


@pytest.mark.parametrize("flags", [["--standardize", "--top-p", 0.9], ["--sample-steps", 2, "--penalty-alpha", 0]])
def test_contrastive_flags_are_rejected_for_other_methods(flags, checkpoint):
    assert f"{flags[0]} is for contrastive search" in run_cli("generate", "Hi", "--model", checkpoint, *flags).err
