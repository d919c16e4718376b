import pytest
import torch
import transformers

from fastdecode import FilterLogitsProcessor
from tests import tiny


def test_transformers_samples_the_same_tokens_as_with_its_own_filters():
    model, filters = tiny.get_cached_model("llama"), {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.1}
    arguments = tiny.build_batch(model) | {"do_sample": True, "max_new_tokens": 20}
    torch.manual_seed(0)
    expected = model.generate(**arguments, **filters)
    torch.manual_seed(0)
    assert torch.equal(
        model.generate(**arguments, top_k=0, logits_processor=[FilterLogitsProcessor(**filters)]), expected
    )


def test_each_row_can_have_its_own_value():
    scores, top_ks = torch.randn(3, 50, generator=torch.Generator().manual_seed(0)), [2, 5, 40]
    expected = [transformers.TopKLogitsWarper(k)(None, row[None]) for k, row in zip(top_ks, scores, strict=True)]
    assert torch.equal(FilterLogitsProcessor(top_k=torch.tensor(top_ks))(None, scores), torch.cat(expected))


def test_the_constructor_rejects_an_invalid_value():
    with pytest.raises(ValueError, match="For 95%"):
        FilterLogitsProcessor(top_p=95)
