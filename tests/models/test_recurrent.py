import pytest
import torch
from torch import nn

import fastdecode
from tests import reference

IDS = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 3]])
MASK = (IDS > 0).long()


class Body(nn.Module):
    def __init__(self, rnn_class):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(40, 12), rnn_class(12, 16, num_layers=2, batch_first=True)

    def forward(self, tokens, state):
        return self.rnn(self.embed(tokens), state)


@pytest.fixture(params=[nn.LSTM, nn.GRU])
def model(request):
    torch.manual_seed(0)
    model = fastdecode.Recurrent(Body(request.param), nn.Linear(16, 40))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.6)
    return model


def build_uncached_forward(model):
    def forward(sequences):
        hidden, _ = model.body(sequences, None)
        return model.head(hidden), hidden

    return forward


@pytest.mark.parametrize("k", [1, 4])
def test_each_padded_row_matches_the_reference_search(model, k):
    tokens = fastdecode.generate(model, IDS, attention_mask=MASK, penalty_alpha=0.6, top_k=k, max_new_tokens=9)
    for row, ids in zip(tokens, IDS, strict=True):
        assert row[4:].equal(reference.run_search(build_uncached_forward(model), ids[ids > 0], 9, k)[0])


def test_sampling_matches_multinomial(model):
    torch.manual_seed(3)
    tokens = fastdecode.generate(
        model, IDS[1:], do_sample=True, temperature=0.8, num_return_sequences=3, max_new_tokens=6
    )
    torch.manual_seed(3)
    sequences = IDS[1:].repeat(3, 1)
    for _ in range(6):
        sequences = torch.cat(
            [sequences, (build_uncached_forward(model)(sequences)[0][:, -1] / 0.8).softmax(1).multinomial(1)], 1
        )
    assert tokens.equal(sequences)


def test_a_wide_beam_search_finds_the_most_likely_token_pair(model):
    prompt = IDS[1]
    first = build_uncached_forward(model)(prompt[None])[0][0, -1].log_softmax(0)
    second = build_uncached_forward(model)(torch.cat([prompt.repeat(40, 1), torch.arange(40)[:, None]], 1))[0][
        :, -1
    ].log_softmax(1)
    best = divmod(int((first[:, None] + second).argmax()), 40)
    assert tuple(fastdecode.generate(model, prompt[None], num_beams=20, max_new_tokens=2)[0, 4:].tolist()) == best


def test_arguments_that_need_transformers_loop_are_rejected(model):
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens is set"):
        fastdecode.generate(model, IDS, prompt_lookup_num_tokens=2)


def test_an_invalid_batch_dimension_or_token_id_is_rejected(model):
    with pytest.raises(ValueError, match=r"state_batch_dim=0 .*\[2, 7, 16\]"):
        fastdecode.Recurrent(model.body, model.head, state_batch_dim=0)
    with pytest.raises(ValueError, match=r"input_ids must be in \[0, 40\), got 49"):
        fastdecode.generate(model, IDS + 40, max_new_tokens=1)
