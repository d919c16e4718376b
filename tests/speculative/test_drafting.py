"""The drafter, its tables, the controller, and the arguments that configure them."""

import itertools
import random

import numpy as np
import pytest
import torch

import fastdecode
from fastdecode import DecodingParams, Engine
from fastdecode.runtime import pass_costs
from fastdecode.runtime.pass_costs import measure_pass_costs  # the fixture in conftest.py replaces the module's
from fastdecode.speculative import controller, warm_table
from fastdecode.speculative.context import DraftContext
from fastdecode.speculative.controller import PASS_SIZES, PassCosts, PassLoad
from fastdecode.speculative.drafter import DraftNode, NgramDrafter
from fastdecode.speculative.ngram_table import TOP_COUNT, NgramTable
from fastdecode.speculative.tree import DraftTree
from tests import tiny
from tests.engine.helpers import build_prompt, collect_tokens, run_transformers

CPU_COSTS = PassCosts([1, 1.1, 1.1, 1.5, 1.8, 2.1, 2.7, 3.3, 4.5, 5.7], 0, 0)


def create_context(token_ids):
    return DraftContext(token_ids, 10**6, 0, 0, 0)


def get_path(token_ids, parents, node):
    return (*get_path(token_ids, parents, parents[node]), token_ids[node]) if node else ()


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_keeps_its_paths_and_its_subtree_ends_describe_the_ancestors(seed):
    rng = random.Random(seed)
    token_ids, parents = list(range(30)), [-1, *(rng.randrange(node) for node in range(1, 30))]
    tree = DraftTree(token_ids, parents)
    paths = [get_path(tree.token_ids, tree.parents, node) for node in range(30)]
    assert sorted(paths) == sorted(get_path(token_ids, parents, node) for node in range(30))
    assert tree.depths == list(map(len, paths))
    for ancestor, node in itertools.product(range(30), repeat=2):
        is_prefix = paths[node][: len(paths[ancestor])] == paths[ancestor]
        assert (ancestor <= node < tree.subtree_ends[ancestor]) == is_prefix


def test_the_longest_matching_suffix_outranks_a_more_recent_shorter_one():
    context = create_context([1, 2, 3, 4, 5, 6, 7, 8, 9, 4, 0, 1, 2, 3, 4])
    nodes = list(itertools.islice(NgramDrafter(10, NgramTable.create_empty(), None).generate_nodes(context, 9), 4))
    assert [(node.parent, node.token_id) for node in nodes] == [(0, 5), (1, 6), (2, 7), (3, 8)]


def test_a_warm_table_averages_the_distributions_of_an_ngram_and_a_damaged_file_is_reported():
    probs = np.array([[1.0] + [0] * (TOP_COUNT - 1)])
    texts = [([4, token_id], (token_id + np.arange(TOP_COUNT))[None], probs) for token_id in (1, 1, 1, 2)]
    config = tiny.build_model("llama", vocab_size=17).config
    assert warm_table.load_warm_table(config) is None
    path = warm_table.save_warm_table(warm_table.build_warm_table(texts), config)
    drafter = NgramDrafter(17, NgramTable.create_empty(), warm_table.load_warm_table(config))
    first, second = drafter.generate_nodes(create_context([9, 4]), 1)
    assert (first.token_id, second.token_id, first.prob / second.prob) == (1, 2, pytest.approx(3, rel=0.01))
    path.unlink()
    path.write_bytes(b"damaged")
    with pytest.warns(RuntimeWarning, match="fastdecode warm"):
        assert warm_table.load_warm_table(config) is None


@pytest.mark.parametrize("seed", range(20))
def test_the_controller_selects_what_an_exhaustive_search_does(seed):
    rng, row_count = random.Random(seed), 1 + seed % 3
    probs = [np.cumprod([rng.random() ** (0.03 * seed + 0.01) for _ in range(64)]).tolist() for _ in range(row_count)]
    costs = controller.list_relative_costs(CPU_COSTS, PassLoad(row_count, row_count, 0))
    streams = [iter([DraftNode(prob, 0, 0, prob) for prob in row]) for row in probs]
    selected = controller.select_nodes(streams, [create_context([0]) for _ in probs], costs, row_count)
    ranked = sorted(itertools.chain(*probs), reverse=True)
    count, _ = max([(0, 1), *costs], key=lambda pair: sum(ranked[: pair[0]]) - row_count * pair[1])
    assert sorted((node.prob for nodes in selected for node in nodes), reverse=True) == ranked[:count]


def test_a_device_drafts_wide_for_one_row_and_not_at_all_for_a_full_batch_or_costly_tokens():
    costs = PassCosts([1 + 0.005 * size for size in PASS_SIZES], 0, 0)
    assert [controller.select_node_count(costs, PassLoad(rows, rows, 0)) for rows in (1, 8, 64)] == [16, 8, 1]
    assert controller.select_node_count(PassCosts(PASS_SIZES, 0, 0), PassLoad(1, 1, 0)) == 1


def test_the_tree_shrinks_to_one_node_where_no_draft_is_accepted(monkeypatch):
    def generate_wrong_nodes(self, context, max_depth):
        scale = context.acceptance_scale
        return (DraftNode((0.8 * scale) ** depth, 3, depth - 1, 0.8**depth) for depth in range(1, max_depth + 1))

    monkeypatch.setattr(NgramDrafter, "generate_nodes", generate_wrong_nodes)
    monkeypatch.setattr("fastdecode.runtime.speculators.verify_kernel", lambda *arguments: False)
    monkeypatch.setattr("fastdecode.runtime.speculators.get_pass_costs", lambda *arguments: CPU_COSTS)
    engine = Engine(tiny.get_cached_model("llama"))
    collect_tokens(engine, [(build_prompt(5), DecodingParams(max_new_tokens=200, logit_bias={3: -100}))])
    assert 0 < engine.stats.draft_token_count < 0.3 * engine.stats.decode_pass_count


def test_only_requests_with_equal_salts_share_draft_statistics():
    engine, pass_counts = Engine(tiny.get_cached_model("llama"), speculate=4), []
    for salt in "aab":
        initial_count = engine.stats.decode_pass_count
        collect_tokens(engine, [(build_prompt(5), DecodingParams(max_new_tokens=16, cache_salt=salt))])
        pass_counts.append(engine.stats.decode_pass_count - initial_count)
    assert pass_counts[1] < pass_counts[0] == pass_counts[2]


def test_costs_are_fitted_from_timings_and_stored_only_if_the_timings_agree(monkeypatch):
    def time_pass(token_count, context_length):
        return 1e-3 * (1 + token_count / 8) + 1e-7 * (context_length - 8) * (2 + token_count)

    costs, is_reliable = measure_pass_costs(time_pass, None, 0)
    assert is_reliable and costs.estimate_seconds(48, 1, 1024) == pytest.approx(time_pass(48, 1024), rel=0.02)
    noise = itertools.cycle([1, 2, 3, 2, 2])
    assert not measure_pass_costs(lambda *case: time_pass(*case) * next(noise), None, 0)[1]

    assert not measure_pass_costs(lambda size, length: 1 if size == 1 else 15, None, 0)[1]  # worse than single steps

    model = fastdecode.Decoder(tiny.build_model("llama", vocab_size=19)).loaded_model.causal_lm
    measurements = []

    def measure_once(*arguments):
        measurements.append(measure_pass_costs(*arguments)[0])
        return measurements[-1], True

    monkeypatch.setattr(pass_costs, "measure_pass_costs", measure_once)
    for _ in range(2):  # as in two processes
        monkeypatch.setattr(pass_costs, "_costs", {})
        with torch.inference_mode():
            assert [pass_costs.get_pass_costs(model, 0, pass_costs.create_host_timer)] == measurements


@pytest.mark.parametrize("settings", [{"prompt_lookup_num_tokens": 3}, {"num_assistant_tokens": 2}])
def test_transformers_draft_arguments_take_the_shared_cache(settings):
    model, prompt = tiny.get_cached_model("llama"), build_prompt(4) * 3
    settings = settings | ({"assistant_model": model} if "num_assistant_tokens" in settings else {})
    assert fastdecode.explain(model, **settings).path == "shared cache"
    decoder = fastdecode.Decoder(model)
    output = decoder.generate(torch.tensor([prompt], device=model.device), max_new_tokens=40, **settings)
    assert output[0, len(prompt) :].tolist() == run_transformers(model, prompt, max_new_tokens=40)
    assert decoder.stats.accepted_draft_token_count > 0


def test_an_assistant_that_cannot_draft_goes_to_transformers_or_is_refused():
    model, assistant = tiny.get_cached_model("llama"), tiny.build_model("llama", vocab_size=50)
    route = fastdecode.explain(model, assistant_model=assistant)
    assert route.path == "transformers" and "50 tokens" in route.reason
    with pytest.raises(ValueError, match="50 tokens"):
        Engine(model, assistant_model=assistant)
    with pytest.raises(TypeError, match="assistant_model must be a transformers model, got str"):
        Engine(model, assistant_model="name")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculate": 0}, r"speculate must be in \[1, 64\], got 0"),
        ({"speculate": "yes"}, "speculate must be an integer"),
        ({"speculate": False, "prompt_lookup_num_tokens": 3}, "disables the drafts"),
    ],
)
def test_bad_arguments_are_refused(settings, message):
    model = tiny.get_cached_model("llama")
    with pytest.raises((ValueError, TypeError), match=message):
        fastdecode.generate(model, **tiny.build_batch(model), max_new_tokens=3, **settings)


def test_a_tree_size_that_the_call_cannot_use_gives_a_warning():
    model = tiny.get_cached_model("llama")
    with pytest.warns(UserWarning, match="speculate=8 is not used by this call: its route is beam"):
        fastdecode.generate(model, **tiny.build_batch(model), max_new_tokens=3, num_beams=2, speculate=8)
