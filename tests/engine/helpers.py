"""Random requests, a driver for the engine, and references that do not use it."""

import random
from collections import defaultdict

import torch

from fastdecode import DecodingParams, Engine
from tests import tiny

NAN_TOKEN = tiny.VOCAB_SIZE - 1  # in no random prompt, so that a test can make it produce NaN


def build_prompt(length, seed=0):
    return [random.Random(seed * 1000 + index).randrange(3, NAN_TOKEN) for index in range(length)]


def choose_method(rng):
    seed = rng.randrange(-100, 100)
    return rng.choice(
        [
            {},
            {"repetition_penalty": 1.5},
            {"do_sample": True, "seed": seed, "temperature": rng.uniform(0.5, 2), "top_p": 0.9},
            {"do_sample": True, "seed": seed, "top_k": rng.randint(2, 20), "min_p": 0.05, "presence_penalty": 1.0},
            {"penalty_alpha": 0.6, "frequency_penalty": 0.5},
            {"penalty_alpha": rng.uniform(0.2, 0.9), "top_k": rng.randint(2, 7)},
        ]
    )


def build_mixed_requests(count, seed=0, max_length=24):
    rng = random.Random(seed)
    return [
        (build_prompt(rng.randint(1, max_length), index), DecodingParams(max_new_tokens=length, **choose_method(rng)))
        for index in range(count)
        for length in [rng.randint(1, max_length)]
    ]


def collect_updates(engine, requests=(), should_add=lambda: True):
    """Runs until the engine is idle. Returns the updates of `requests`, or else of all requests in order of id."""
    pending, request_ids, updates = list(requests), [], defaultdict(list)
    while pending or engine.has_work:
        while pending and should_add():
            request_ids.append(engine.add(*pending.pop(0)))
        for update in engine.step():
            updates[update.request_id].append(update)
        assert engine.load.cache_bytes <= engine.cache_bytes
    return [updates[request_id] for request_id in request_ids or sorted(updates)]


def join_tokens(updates):
    return [token for update in updates for token in update.token_ids]


def collect_tokens(engine, requests=(), **kwargs):
    return [join_tokens(updates) for updates in collect_updates(engine, requests, **kwargs)]


def run_alone(model, requests):
    engine = Engine(model, max_batch=1, max_graphs=0, prefix_caching=False, speculate=False)
    return [collect_tokens(engine, [request])[0] for request in requests]


def assert_no_block_is_held(engine):
    assert engine.load == (0, 0, 0)
    assert not any(any(pool.reference_counts) for pool in engine._scheduler.cache.pools)


@torch.no_grad()
def compute_logits(model, token_ids):
    return model(torch.tensor([token_ids], device=model.device)).logits[0]


def run_transformers(model, token_ids, **settings):
    inputs = torch.tensor([token_ids], device=model.device)
    return model.generate(inputs, attention_mask=torch.ones_like(inputs), **settings)[0, len(token_ids) :].tolist()
