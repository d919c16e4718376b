"""Invalid input raises an error that names the argument and its value."""

import math
import re

import numpy as np
import pytest
import torch

from fastdecode import ops

LOGITS, IDS = torch.zeros(2, 5), torch.zeros(2, dtype=torch.int64)
SELECT = {"probs": torch.ones(2, 3), "candidates": torch.ones(2, 3, 4), "context": torch.ones(2, 6, 4), "alpha": 0.6}


@pytest.mark.parametrize("function", [ops.sample, ops.filter_logits])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"top_p": 95}, ValueError, "top_p must be in (0, 1], got 95. For 95%, pass 0.95."),
        ({"top_p": 0}, ValueError, "top_p must be in (0, 1], got 0."),
        ({"top_p": math.nan}, ValueError, "top_p must be in (0, 1], got nan."),
        ({"min_p": -0.1}, ValueError, "min_p must be in [0, 1], got -0.1."),
        ({"temperature": -1}, ValueError, "temperature must be finite and at least 0, got -1."),
        ({"temperature": math.inf}, ValueError, "temperature must be finite and at least 0, got inf."),
        ({"temperature": "hot"}, TypeError, "temperature must be a number, got 'hot'."),
        ({"top_k": -1}, ValueError, "top_k must be at least 0, got -1."),
        ({"top_k": 2.5}, TypeError, "top_k must be an integer, got 2.5."),
        ({"top_k": True}, TypeError, "top_k must be an integer, got True."),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must be torch.int64 or torch.int32, got torch.float32."),
        ({"top_p": torch.ones(3)}, ValueError, "top_p must have shape [B=2], got [3]."),
        ({"top_p": torch.ones(2, device="meta")}, ValueError, "top_p must be on cpu like the other tensors, got meta."),
        ({"logits": [[1.0]]}, TypeError, "logits must be a tensor, got list."),
        ({"logits": LOGITS[0]}, ValueError, "logits must have shape [B, V], got [5]."),
        ({"logits": LOGITS.long()}, TypeError, "got torch.int64."),
        ({"logits": LOGITS[:, :0]}, ValueError, "logits must have at least one token, got shape [2, 0]."),
        ({"backend": "cuda"}, ValueError, "backend must be 'auto', 'torch' or 'triton', got 'cuda'."),
    ],
)
def test_invalid_logits_or_filters_raise(function, arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(**{"logits": LOGITS, **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seeds": IDS}, ValueError, "seeds was given, but offsets is None."),
        ({"offsets": IDS}, ValueError, "offsets was given, but seeds is None."),
        ({"seeds": 1, "offsets": IDS}, TypeError, "seeds must be a tensor, got int."),
        ({"seeds": IDS, "offsets": IDS[:1]}, ValueError, "offsets must have shape [B=2], got [1]."),
        ({"seeds": IDS, "offsets": IDS, "generator": torch.Generator()}, ValueError, "generator must be None when"),
        ({"generator": 42}, TypeError, "generator must be a torch.Generator or None, got 42."),
        ({"logits": LOGITS.to("meta"), "generator": torch.Generator()}, ValueError, "generator must be on meta"),
    ],
)
def test_invalid_seeds_or_generator_raise(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ops.sample(**{"logits": LOGITS, **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"alpha": -0.5}, ValueError, "alpha must be finite and at least 0, got -0.5."),
        ({"probs": torch.ones(2, 4)}, ValueError, "probs must have shape [B=2, K=3], got [2, 4]."),
        ({"context": torch.ones(2, 6, 5)}, ValueError, "context must have shape [B=2, T, H=4], got [2, 6, 5]."),
        ({"candidates": torch.ones(2, 0, 4)}, ValueError, "candidates must have at least one candidate"),
        ({"mask": torch.ones(2, 6)}, TypeError, "mask must be torch.bool, got torch.float32."),
        ({"mask": torch.ones(2, 5).bool()}, ValueError, "mask must have shape [B=2, T=6], got [2, 5]."),
    ],
)
def test_invalid_states_raise(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ops.contrastive_select(**{**SELECT, **arguments})


def test_numpy_numbers_float64_and_tensors_that_require_grad_are_accepted():
    logits = torch.tensor([[1.0, 4.0, 2.0]], dtype=torch.float64, requires_grad=True)
    filtered = ops.filter_logits(logits, top_k=np.int64(2), temperature=np.float32(2))
    assert filtered.tolist() == [[-math.inf, 2, 1]]
    assert not filtered.requires_grad
