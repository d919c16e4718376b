"""Tests prefix caching, forking and preemption through the HTTP API."""

from fastdecode.cache.spec import BLOCK_SIZE
from tests.serving.fixtures import Server, build_tokenizer, generate_greedy_text

PROMPT = "0123456789" * 10
PROMPT_LENGTH = len(build_tokenizer().encode(PROMPT))
CACHED_LENGTH = PROMPT_LENGTH // BLOCK_SIZE * BLOCK_SIZE


def get_cached_tokens(server, **fields):
    """Also checks that every choice is transformers' greedy output."""
    response = server.http.post("/v1/completions", json={"prompt": PROMPT, "temperature": 0} | fields).json()
    assert {choice["text"] for choice in response["choices"]} == {generate_greedy_text(PROMPT, 16)}
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_only_requests_with_equal_salt_and_user_share_a_prefix(server):
    identities = [{}, {"cache_salt": "a"}, {"user": "a"}, {"safety_identifier": "a"}, {"cache_salt": "a", "user": "a"}]
    names = "prefix_cache_queries_total", "prefix_cache_hits_total"
    initial_values = [server.get_metric(name) for name in names]
    assert [get_cached_tokens(server, **fields) for fields in identities] == [0] * 5
    assert [get_cached_tokens(server, **fields) for fields in identities] == [CACHED_LENGTH] * 5
    increments = [server.get_metric(name) - value for name, value in zip(names, initial_values, strict=True)]
    assert increments == [10 * PROMPT_LENGTH, 5 * CACHED_LENGTH]


def test_n_choices_share_one_prefill_and_usage_counts_the_prompt_once(server):
    initial_hits = server.get_metric("prefix_cache_hits_total")
    assert get_cached_tokens(server, n=3, cache_salt="n") == 0
    assert server.get_metric("prefix_cache_hits_total") - initial_hits >= 2 * CACHED_LENGTH
    assert get_cached_tokens(server, n=3, cache_salt="n") == CACHED_LENGTH


def test_metrics_count_the_passes_that_drafts_save(server):
    names = "decode_passes_total", "accepted_draft_tokens_total"
    initial_values = [server.get_metric(name) for name in names]
    body = {"prompt": "ab", "max_tokens": 40, "ignore_eos": True, "temperature": 0}
    assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 40
    assert sum(map(server.get_metric, names)) - sum(initial_values) == 39  # the prefill gives the first token
    pass_count, accepted_count = map(server.get_metric, names)
    assert server.get_metric("tokens_per_pass") == 1 + accepted_count / pass_count


def test_a_small_cache_without_prefix_caching_preempts_and_never_hits(model_directory, tmp_path):
    with Server(model_directory, tmp_path, "--no-prefix-caching", "--cache-gib", "0.0002") as server:
        assert [get_cached_tokens(server) for _ in range(2)] == [0, 0]
        max_tokens = server.http.get("/v1/models").json()["data"][0]["max_model_len"] - 1
        body = {"prompt": ["a", "b"], "max_tokens": max_tokens, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 2 * max_tokens
        assert server.get_metric("preemptions_total") > 0
