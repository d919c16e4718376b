import pytest
import torch
import torch.nn.functional as F

import fastdecode
from tests import reference, tiny

CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 4}


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.5, "temperature": 1.5}, {"min_p": 0.3}], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_nucleus_sampling_is_followed_by_contrastive_search(family, filters):
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model) | {"num_return_sequences": 2}
    torch.manual_seed(0)
    sampled = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=3, **{"top_p": 0.95} | filters)
    mask = F.pad(inputs["attention_mask"].repeat_interleave(2, 0), (0, 3), value=1)
    continuation, _ = reference.run_batch_search(model, {"input_ids": sampled, "attention_mask": mask}, 7)
    torch.manual_seed(0)
    actual = fastdecode.generate(model, **inputs, **CONTRASTIVE, sample_steps=3, max_new_tokens=10, **filters)
    assert actual.tolist() == torch.cat([sampled, continuation], 1).tolist()


def test_an_encoder_decoder_continues_its_samples_with_contrastive_search():
    model = tiny.get_cached_model("t5", True)
    source = tiny.build_batch(model, [6])["input_ids"]

    def forward(sequences):
        out = model(source.expand(len(sequences), -1), decoder_input_ids=sequences, output_hidden_states=True)
        return out.logits, out.decoder_hidden_states[-1]

    torch.manual_seed(0)
    actual = fastdecode.generate(model, source, **CONTRASTIVE, sample_steps=2, max_new_tokens=8, num_return_sequences=3)
    assert len({tuple(row) for row in actual.tolist()}) == 3
    for row in actual:
        assert row[3:].tolist() == reference.run_search(forward, row[:3], 6)[0].tolist()


def test_a_decoder_with_hidden_stats_continues_its_samples_with_contrastive_search():
    model = tiny.get_cached_model("llama")
    settings = CONTRASTIVE | {"hidden_stats": fastdecode.calibrate(model), "max_length": 20}
    ids = tiny.build_batch(model, [5])["input_ids"]
    actual = fastdecode.Decoder(model).generate(ids, **settings, sample_steps=4, num_return_sequences=3)
    assert torch.equal(
        actual, fastdecode.generate(model, actual[:, :9], attention_mask=torch.ones_like(actual[:, :9]), **settings)
    )


@pytest.mark.parametrize("steps", [5, 50])
def test_sample_steps_of_at_least_max_new_tokens_is_nucleus_sampling(steps):
    model = tiny.get_cached_model("llama")
    inputs = tiny.build_batch(model) | {"max_new_tokens": 5}
    torch.manual_seed(1)
    expected = model.generate(**inputs, do_sample=True, top_k=0, top_p=0.95)
    torch.manual_seed(1)
    assert torch.equal(fastdecode.generate(model, **inputs, **CONTRASTIVE, sample_steps=steps), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (CONTRASTIVE | {"sample_steps": -1}, "got -1"),
        (CONTRASTIVE | {"sample_steps": 1.5}, r"got 1\.5"),
        (CONTRASTIVE | {"sample_steps": 2, "top_p": 95}, "top_p"),
        (CONTRASTIVE | {"num_return_sequences": 2}, "Pass sample_steps"),
        ({"sample_steps": 2, "do_sample": True}, "only to contrastive search"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    model = tiny.get_cached_model("gpt2")
    with pytest.raises((TypeError, ValueError), match=message):
        fastdecode.generate(model, **tiny.build_batch(model), max_new_tokens=4, **settings)
