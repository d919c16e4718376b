"""`Engine` limits a request to the context length that RoPE scaling gives the model."""

import pytest

import fastdecode
from tests import tiny

LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
DEFAULT = {"rope_type": "default", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "rope_parameters", "expected"),
    [
        ("llama", DEFAULT, 640),
        ("llama", LINEAR, 1280),
        ("llama", YARN, 2560),
        ("qwen2", YARN | {"original_max_position_embeddings": 512}, 2048),
        ("gpt_oss", YARN | {"original_max_position_embeddings": 160}, 640),
        ("gemma3_text", {"full_attention": LINEAR, "sliding_attention": DEFAULT}, 640),
    ],
)
def test_the_engine_enforces_the_scaled_context_length(family, rope_parameters, expected):
    engine = fastdecode.Engine(tiny.build_model(family, rope_parameters=rope_parameters), cache_bytes=2**26)
    assert engine.max_length == expected
    engine.add([5] * (expected - 2), fastdecode.DecodingParams(max_new_tokens=2))
    with pytest.raises(ValueError, match=str(expected)):
        engine.add([5] * (expected - 2), fastdecode.DecodingParams(max_new_tokens=3))
