"""Assertions that `generate`, `Decoder` and `Engine` all run a model correctly on the shared cache."""

import fastdecode
from tests import reference, tiny

STEP_COUNT = 6
CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": STEP_COUNT}


def run_engine(engine, prompt, **settings):
    """The output token ids of one request."""
    engine.add(prompt, fastdecode.DecodingParams(**settings))
    token_ids = []
    while engine.has_work:
        token_ids += [token_id for update in engine.step() for token_id in update.token_ids]
    return token_ids


def assert_shared_cache_matches(model, reference_model):
    """Compares greedy and contrastive search on `model` with uncached passes of `reference_model`."""
    inputs = tiny.build_batch(reference_model, (9, 4))
    decoder, engine = fastdecode.Decoder(model), fastdecode.Engine(model)
    for top_k in (1, 4):
        settings = CONTRASTIVE if top_k > 1 else {"max_new_tokens": STEP_COUNT}
        expected = reference.run_batch_search(reference_model, inputs, STEP_COUNT, k=top_k)[0].tolist()
        assert fastdecode.explain(model, **inputs, **settings).path == "shared cache"
        assert fastdecode.generate(model, **inputs, **settings)[:, 9:].tolist() == expected
        assert decoder.generate(**inputs, **settings)[:, 9:].tolist() == expected
        assert run_engine(engine, inputs["input_ids"][0].tolist(), **settings) == expected[0]
