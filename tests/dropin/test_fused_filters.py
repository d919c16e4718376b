"""`generate` replaces transformers' warpers with the sampler's filters, and keeps its tokens and scores."""

import pytest
import torch
import transformers

import fastdecode
from tests import tiny


@pytest.mark.parametrize("returns_scores", [False, True])
def test_truncation_warpers_are_fused_in_the_order_of_transformers(returns_scores, monkeypatch):
    model = tiny.get_cached_model("llama")
    input_ids = torch.tensor([[5, 9, 12], [7, 7, 30]], device=model.device)
    settings = {"temperature": 1.3, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "typical_p": 0.6}
    settings |= {"epsilon_cutoff": 0.03, "eta_cutoff": 0.2, "do_sample": True, "max_new_tokens": 12}
    settings |= {"return_dict_in_generate": True, "output_scores": returns_scores}
    torch.manual_seed(0)
    expected, expected_draw = model.generate(input_ids, **settings), torch.rand(1, device=model.device)
    for name in ("Temperature", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta"):
        monkeypatch.setattr(getattr(transformers, f"{name}LogitsWarper"), "__call__", None)
    torch.manual_seed(0)
    actual = fastdecode.generate(model, input_ids, **settings)
    assert actual.sequences.equal(expected.sequences) and torch.rand(1, device=model.device) == expected_draw
    torch.testing.assert_close(actual.scores, expected.scores, rtol=0, atol=1e-4)
