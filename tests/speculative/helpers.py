"""Drafts that ignore the drafter, and requests whose results are compared in full."""

import dataclasses
import itertools
import random

import pytest

from fastdecode.speculative.drafter import DraftNode, NgramDrafter
from tests.engine.helpers import NAN_TOKEN, build_mixed_requests, join_tokens, run_alone


def use_arbitrary_drafts(monkeypatch, rng, expected_sequences, wrong_tokens=range(NAN_TOKEN)):
    """Each tree has a random shape. With an accuracy that varies by tree, a node continues an expected sequence."""

    def generate_nodes(self, context, max_depth):
        known = context.token_ids
        candidates = [sequence[len(known) :] for sequence in expected_sequences if sequence[: len(known)] == known]
        continuation, accuracy = rng.choice(candidates or [[]]), rng.choice([0, 0.5, 0.9, 1])
        paths = [()]
        for _ in itertools.repeat(None, rng.choice([0, 2, 10, 100])):
            parent = len(paths) - 1 if rng.random() < 0.6 else rng.randrange(len(paths))
            depth = len(paths[parent])
            is_right = depth < len(continuation) and rng.random() < accuracy
            path = (*paths[parent], continuation[depth] if is_right else rng.choice(wrong_tokens))
            if depth < max_depth and path not in paths:
                paths.append(path)
                yield DraftNode(0.9, path[-1], parent, 0.0)

    monkeypatch.setattr(NgramDrafter, "generate_nodes", generate_nodes)


def build_requests_that_stop(model, count, seed, logit_bias=None):
    """Mixed requests with logprobs. Some end at a token of their own output, with or without a minimum length."""
    rng, requests = random.Random(seed), build_mixed_requests(count, seed, max_length=30)
    requests = [(prompt, dataclasses.replace(params, logit_bias=logit_bias)) for prompt, params in requests]
    for index, ((prompt, params), output) in enumerate(zip(requests, run_alone(model, requests), strict=True)):
        fields = {
            "logprobs": rng.choice([None, 0, 3]),
            "logit_bias": logit_bias or rng.choice([None, {output[0]: -1.5}]),
        }
        if rng.random() < 0.6:
            fields |= {"eos_token_id": rng.choice(output), "min_new_tokens": rng.choice([0, len(output) // 2])}
        requests[index] = prompt, dataclasses.replace(params, **fields)
    return requests


def assert_same_results(actual_updates, expected_updates):
    for actual, expected in zip(actual_updates, expected_updates, strict=True):
        assert join_tokens(actual) == join_tokens(expected)
        assert [update.finish_reason for update in actual] == [None] * (len(actual) - 1) + [expected[-1].finish_reason]
        logprobs = [[entry for update in updates for entry in update.logprobs or ()] for updates in (actual, expected)]
        for entry, expected_entry in zip(*logprobs, strict=True):
            assert entry.logprob == pytest.approx(expected_entry.logprob, abs=1e-4)
            assert entry.top == pytest.approx(expected_entry.top, abs=1e-4)
