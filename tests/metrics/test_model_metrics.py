"""The metrics that run a model."""

import io
import math
import random
import sys

import pytest
import torch
import torch.nn.functional as F

from fastdecode import metrics
from tests import tiny
from tests.tiny_text import build_ascii_tokenizer, build_byte_tokenizer

TOKENIZER = build_ascii_tokenizer()
PREFIXES, TEXTS = ["Once", "It was a"], [" upon a time", " dark"]


def encode_text(text):
    return torch.tensor([TOKENIZER(text)["input_ids"]])


@torch.no_grad()
def compute_loss(model, prefix, text):
    """transformers' own mean loss on the text."""
    if model.config.is_encoder_decoder:
        return float(model(encode_text(prefix), labels=encode_text(text)).loss)
    labels = encode_text(prefix + text)
    labels[:, : encode_text(prefix).shape[1]] = -100
    return float(model(encode_text(prefix + text), labels=labels).loss)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "t5"])
def test_coherence_averages_texts_and_perplexity_tokens(model_type):
    model = tiny.build_model(model_type, model_type == "t5", decoder_start_token_id=1)
    first, second = (compute_loss(model, *pair) for pair in zip(PREFIXES, TEXTS, strict=True))
    assert metrics.coherence(model, TOKENIZER, [*PREFIXES, "x"], [*TEXTS, ""]) == pytest.approx(-(first + second) / 2)
    expected = math.exp((12 * first + 5 * second) / 17)
    assert metrics.perplexity(model, TOKENIZER, TEXTS, PREFIXES) == pytest.approx(expected, rel=1e-4)


def test_a_text_without_a_prefix_follows_the_start_token():
    model = tiny.build_model("llama")
    assert metrics.perplexity(model, TOKENIZER, "Hello") == pytest.approx(
        math.exp(compute_loss(model, "<s>", "Hello")), 1e-4
    )


def test_a_text_gains_no_space_from_a_tokenizer_that_prepends_one():
    tokenizer = build_byte_tokenizer(fallback=True)
    model = tiny.build_model("llama", vocab_size=len(tokenizer))
    joint_ids = torch.tensor([tokenizer("today")["input_ids"]])
    expected = model(joint_ids).logits[0, -4:-1].log_softmax(1)[range(3), joint_ids[0, -3:]].mean().item()
    assert metrics.coherence(model, tokenizer, "to", "day") == pytest.approx(expected)


def test_long_texts_are_scored_once_per_token_in_overlapping_windows():
    model, text = tiny.build_model("gpt2", n_positions=8), "abcdefghijklmnopq"
    windows = [(0, 1, 9), (4, 9, 13), (8, 13, 17)]  # window start, first scored index, window end
    total = 0.0
    for first, scored, end in windows:
        logits = model(encode_text(text[first : end - 1])).logits[0, scored - end :]
        total -= F.cross_entropy(logits, encode_text(text[scored:end])[0], reduction="sum").item()
    assert metrics.coherence(model, TOKENIZER, text[0], text[1:]) == pytest.approx(total / 16, rel=1e-5)


def test_similarity_is_the_cosine_of_the_last_states():
    model, rows = tiny.build_model("llama"), [encode_text("abcab")[0], encode_text("xyz")[0]]
    states = [model.model(row[None]).last_hidden_state[0].detach().double() for row in rows]
    cosines = [F.cosine_similarity(text[:, None], text, dim=2) for text in states]
    torch.testing.assert_close(metrics.token_similarity(model, rows[0]), cosines[0].float())
    means = [float(matrix[~torch.eye(len(matrix), dtype=torch.bool)].mean()) for matrix in cosines]
    assert metrics.isotropy(model, [*rows, [7]]) == pytest.approx(1 - sum(means) / 2, rel=1e-5)

    mean, std = torch.linspace(-1, 1, 32), torch.linspace(1, 5, 32)
    scaled = (states[0].float() - mean) / std
    expected = F.cosine_similarity(scaled[:, None], scaled, dim=2)
    torch.testing.assert_close(metrics.token_similarity(model, rows[0], hidden_stats=(mean, std)), expected)


def test_an_encoder_decoder_is_measured_on_its_decoder():
    model = tiny.build_model("t5", True)
    states = model(
        encode_text("source"), decoder_input_ids=encode_text("abc"), output_hidden_states=True
    ).decoder_hidden_states[-1][0]
    actual = metrics.token_similarity(model, encode_text("abc")[0], source=encode_text("source")[0])
    torch.testing.assert_close(actual, F.cosine_similarity(states[:, None], states, dim=2).detach())


def test_a_model_in_training_is_measured_without_dropout_and_stays_in_training():
    model = tiny.build_model("gpt2")
    expected = metrics.coherence(model, TOKENIZER, PREFIXES, TEXTS)
    state = torch.get_rng_state()
    assert metrics.coherence(model.train(), TOKENIZER, PREFIXES, TEXTS) == expected
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_mauve_separates_similar_from_dissimilar_texts():
    model, generator = tiny.build_model("llama"), random.Random(0)
    human, similar, dissimilar = (
        ["".join(generator.choices(pool, k=6)) for _ in range(40)] for pool in ("abc", "abc", "XYZ")
    )
    assert metrics.mauve(model, TOKENIZER, similar, human) > 70
    assert metrics.mauve(model, TOKENIZER, dissimilar, human) < 10


def test_mauve_without_its_package_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mauve", None)
    with pytest.raises(ImportError, match="pip install mauve-text"):
        metrics.mauve(tiny.build_model("llama"), TOKENIZER, TEXTS, TEXTS)


def test_heat_maps_share_a_scale_and_take_titles_as_text():
    matrices = {r"$\nonsense$": torch.eye(3), "other": torch.full((2, 2), 0.5)}
    figure = metrics.plot_similarity(matrices)
    figure.savefig(io.BytesIO())
    for axes, (title, matrix) in zip(figure.axes, matrices.items(), strict=False):
        (image,) = axes.images
        assert (axes.get_title(), image.get_clim(), image.get_array().tolist()) == (title, (0, 1), matrix.tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: metrics.coherence(model, TOKENIZER, ["a"], TEXTS), "got 1 and 2"),
        (lambda model: metrics.token_similarity(model, encode_text("abc")), "one row of token ids"),
        (lambda model: metrics.token_similarity(model, [3] * 641), "641 tokens"),
        (lambda model: metrics.token_similarity(model, [3], source=[4]), "source is for an encoder"),
        (lambda model: metrics.isotropy(model, [[3]]), "two tokens"),
        (lambda model: metrics.isotropy(model, [[3, 4]], hidden_stats=torch.ones(2, 5)), "size 5, not 32"),
        (lambda model: metrics.mauve(model, TOKENIZER, ["", "a"], TEXTS), "texts must contain at least 2"),
    ],
)
def test_invalid_arguments_are_reported(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny.build_model("llama"))
