import copy

import pytest
import torch
from torch import nn

import fastdecode
from tests import reference, tiny

SEARCH = {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 12}


@torch.no_grad()
def last_states(model, ids):
    return model.base_model(ids).last_hidden_state


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(tiny.VOCAB_SIZE, 32), nn.LSTM(32, 32, batch_first=True)

    def forward(self, tokens, state):
        return self.lstm(self.embed(tokens), state)


def any_model(kind):
    if kind == "lstm":
        return fastdecode.Recurrent(Body(), nn.Linear(32, tiny.VOCAB_SIZE))
    return tiny.build_model(kind, seq2seq=kind in ("t5", "bart"))


def test_given_text_is_measured_without_its_padding_and_first_tokens():
    model = tiny.build_model("gpt2")
    inputs = tiny.build_batch(model)
    rows = [ids[mask.bool()] for ids, mask in zip(*inputs.values(), strict=True)]
    states = torch.cat([last_states(model, row[None])[0, 1:] for row in rows]).double()
    mean, std = fastdecode.calibrate(model, **inputs)
    torch.testing.assert_close((mean, std), (states.mean(0).float(), states.std(0).float()))


def test_text_past_the_context_is_read_in_parts():
    model = tiny.build_model("gpt2", n_positions=8)
    ids = tiny.build_batch(model, [16])["input_ids"]
    torch.testing.assert_close(fastdecode.calibrate(model, ids), fastdecode.calibrate(model, ids.view(2, 8)))


def test_its_own_samples_come_from_the_models_whole_distribution():
    model = tiny.build_model("gpt2")
    torch.manual_seed(0)
    samples = model.generate(torch.ones(32, 1, dtype=torch.int64), do_sample=True, top_k=0, max_new_tokens=80)
    states = last_states(model, samples)[:, 1:].flatten(0, 1)
    mean, std = fastdecode.calibrate(model)
    assert ((mean - states.mean(0)) / states.std(0)).abs().mean() < 0.2
    assert (std / states.std(0)).log().abs().mean() < 0.1
    model.generation_config.update(do_sample=True, top_k=1, num_beams=2, repetition_penalty=5.0)
    assert torch.equal(fastdecode.calibrate(model).std, std)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom", "mamba", "t5", "bart", "lstm"])
def test_it_is_seeded_and_leaves_the_model_and_the_random_state_alone(kind):
    model = any_model(kind).train()
    config, state = copy.deepcopy(model.generation_config), torch.get_rng_state()
    first, again, other = (fastdecode.calibrate(model, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert model.generation_config == config
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert first.mean.shape == first.std.shape == (32,)
    assert not first.mean.requires_grad
    assert torch.equal(first.std, again.std) and not torch.equal(first.std, other.std)


def test_a_patched_or_wrapped_model_gives_the_same():
    from peft import LoraConfig, get_peft_model

    model = tiny.build_model("llama")
    expected = fastdecode.calibrate(model)
    fastdecode.patch(model)
    torch.testing.assert_close(fastdecode.calibrate(model), expected)
    wrapped = get_peft_model(tiny.build_model("llama"), LoraConfig(task_type="CAUSAL_LM"))  # which starts as no change
    torch.testing.assert_close(fastdecode.calibrate(wrapped), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prepared", [False, True], ids=["generate", "Decoder"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom"])
def test_the_search_takes_cosines_of_standardised_states(kind, prepared):
    model = tiny.build_model(kind)
    stats, inputs = fastdecode.calibrate(model), tiny.build_batch(model)
    run = fastdecode.Decoder(model).generate if prepared else lambda **given: fastdecode.generate(model, **given)
    found = run(**inputs, **SEARCH, hidden_stats=stats)
    assert not torch.equal(found, run(**inputs, **SEARCH))

    def forward(texts):
        return model(texts).logits, (last_states(model, texts) - stats.mean) / stats.std

    for row, ids, mask in zip(found, *inputs.values(), strict=True):
        assert row[-12:].tolist() == reference.run_search(forward, ids[mask.bool()], 12)[0].tolist()


def test_a_dimension_that_never_moves_does_no_harm():
    model = tiny.build_model("gpt2")
    model.transformer.ln_f.weight.data[0] = 0
    inputs = tiny.build_batch(model)
    mean, std = fastdecode.calibrate(model)
    muted = fastdecode.HiddenStats(mean, torch.cat([torch.tensor([1e9]), std[1:]]))
    found = fastdecode.generate(model, **inputs, **SEARCH, hidden_stats=fastdecode.HiddenStats(mean, std))
    assert torch.equal(found, fastdecode.generate(model, **inputs, **SEARCH, hidden_stats=muted))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["some text"], "input_ids must be a tensor, got str"),
        ([torch.tensor([3, 4, 5])], r"\[batch, tokens\]"),
        ([torch.tensor([[3, 4]])], "some 600 tokens"),
        ([torch.ones(1, 4)], "token ids"),
        ([torch.tensor([[3, 4]]), torch.tensor([[0, 0]])], "all 0 in row 0"),
        ([None, torch.ones(1, 4)], "without input_ids"),
    ],
)
def test_bad_text_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastdecode.calibrate(tiny.get_cached_model("gpt2"), *arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (SEARCH | {"hidden_stats": fastdecode.HiddenStats(torch.zeros(5), torch.ones(5))}, "Calibrate on this model"),
        (SEARCH | {"hidden_stats": fastdecode.HiddenStats(torch.zeros(32), torch.zeros(32))}, "positive std"),
        ({"hidden_stats": fastdecode.HiddenStats(torch.zeros(32), torch.ones(32))}, "only to contrastive search"),
    ],
)
def test_statistics_that_cannot_apply_are_refused(settings, message):
    model = tiny.get_cached_model("gpt2")
    with pytest.raises(ValueError, match=message):
        fastdecode.generate(model, **tiny.build_batch(model), **settings)
