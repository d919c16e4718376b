"""The captured step and everything around it. Without a GPU, a trace replaces the graph."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

import fastdecode
from fastdecode.dropin import runner_cache
from fastdecode.models.causal_lm import CausalLM
from fastdecode.ops.filters import SamplingFilters
from fastdecode.runtime import cuda_graph
from fastdecode.runtime.input_batch import InputBatch
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.runtime.transfer import upload_batches
from fastdecode.sampling.metadata import SamplingParams
from tests import tiny, tracing

CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 4}
SAMPLING = {"do_sample": True, "top_p": 0.9, "temperature": 1.3}
METHODS = pytest.mark.parametrize("method", [CONTRASTIVE, {}, SAMPLING], ids=["contrastive", "greedy", "sampling"])


@pytest.fixture
def graphs(monkeypatch):
    return tracing.GraphCounter(monkeypatch)


def run_seeded(model, generate=None, **arguments):
    """The result, and the generator's next numbers."""
    torch.manual_seed(0)
    output = generate(**arguments) if generate else fastdecode.generate(model, **arguments)
    return output.tolist(), torch.rand(3, device=model.device).tolist()


def run_eagerly(model, **arguments):
    """With a host processor and a stopping criterion, so that nothing is fused and no step runs ahead."""
    processors = [*arguments.pop("logits_processor", ()), lambda ids, scores: scores]
    with pytest.MonkeyPatch.context() as monkeypatch:
        tracing.disable_graphs(monkeypatch)
        criteria = [lambda ids, *_: ids[:, 0] < 0]
        return run_seeded(model, stopping_criteria=criteria, logits_processor=processors, **arguments)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "gpt_neox", "opt", "phi3"])
def test_a_mixed_step_runs_on_meta_tensors_which_have_no_values_to_read(family):
    model = tiny.build_model(family)
    CausalLM(model)  # the probe of its masks reads values, and is cached
    causal_lm = CausalLM(model.to("meta"))
    group_count = len(causal_lm.cache_spec.group_windows)
    row_params = [
        SamplingParams(candidate_count=4, penalty_alpha=0.6, logprob_count=2, repetition_penalty=1.2),
        SamplingParams(filters=SamplingFilters(top_p=0.9), seed=1, logit_bias={3: 1.0}),
        SamplingParams(min_new_tokens=5, eos_token_ids=(2, 3), frequency_penalty=0.5),
    ]
    options = {"max_rows": 4, "max_candidate_count": 4, "max_graphs": 0, "has_finite_padding": False}
    with torch.inference_mode():
        runner, rows = ModelRunner(causal_lm, [8] * group_count, **options), []
        runner.enable_hidden_states(None)
        for index, params in enumerate(row_params):
            runner.sampler.initialize_row(index, params, [5, 6], [])
            sequence = SequenceState(index, [[index + 1]] * group_count, 2, params, 2)
            rows.append(ScheduledRow(sequence, params.candidate_count))
        batch = InputBatch(rows, runner.sampler.row_count, 4, is_padded=True)
        inputs = upload_batches([batch.build_forward_batch(), batch.build_sampling_metadata()], runner.device)
        with cuda_graph.HostSyncDetector() as detector:
            _, token_ids, _, logprobs = runner._compute_step(*inputs)
    assert detector.sync_op is None
    assert (len(inputs[0].positions), token_ids.shape, logprobs.shape) == (8, (3 * 4,), (4, 4 + 2))


@METHODS
@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2"])
def test_a_replay_gives_the_eager_tokens_with_penalties_and_rows_that_finish_early(graphs, family, method):
    model = tiny.get_cached_model(family)
    arguments = {**tiny.build_batch(model), "max_new_tokens": 30, "repetition_penalty": 1.3, **method}
    unstopped = torch.tensor(run_eagerly(model, **arguments)[0])[:, 9:]
    kept_tokens = set(unstopped[1, :22].tolist())
    eos_token_ids = [next(t for t in [*row.tolist(), 95] if t not in kept_tokens) for row in unstopped[:, 3:]]
    arguments |= {"eos_token_id": eos_token_ids, "min_new_tokens": 3}
    assert run_seeded(model, speculate=False, **arguments) == run_eagerly(model, **arguments)
    assert graphs.capture_count == 1
    assert graphs.replay_count >= 19  # accepted drafts would save steps


def test_growing_the_cache_captures_again(graphs, monkeypatch):
    tiny.use_small_caches(monkeypatch)
    model = tiny.get_cached_model("llama")
    arguments = {**tiny.build_batch(model), "max_new_tokens": 20, **CONTRASTIVE}
    assert run_seeded(model, **arguments) == run_eagerly(model, **arguments)
    assert graphs.capture_count == 2


def test_beam_search_replays_its_forward_pass(graphs):
    model = tiny.get_cached_model("mistral")
    arguments = {**tiny.build_batch(model), "max_new_tokens": 25, "num_beams": 3}
    assert run_seeded(model, **arguments) == run_seeded(model, model.generate, **arguments)
    assert (graphs.capture_count, graphs.replay_count) == (1, 24 - cuda_graph.EAGER_RUN_COUNT)


@METHODS
@pytest.mark.parametrize("extra", [{}, {"no_repeat_ngram_size": 1}], ids=["fused", "processor"])
def test_the_step_that_runs_ahead_of_the_last_token_has_no_effect(graphs, method, extra):
    model, streamed = tiny.get_cached_model("llama"), []
    arguments = {**tiny.build_batch(model, (5,)), "max_new_tokens": 30, "repetition_penalty": 3.0, **method, **extra}
    arguments["eos_token_id"] = run_eagerly(model, **arguments)[0][0][14]
    expected = run_eagerly(model, **arguments)

    class Streamer:
        def put(self, token_ids):
            streamed.extend(token_ids.flatten().tolist())

        def end(self):
            pass

    assert run_seeded(model, **arguments, streamer=Streamer(), speculate=False) == expected
    assert streamed == expected[0][0]
    assert graphs.replay_count >= len(streamed) - 5 - cuda_graph.EAGER_RUN_COUNT
    torch.manual_seed(0)
    assert (
        fastdecode.generate(model, **arguments, return_dict_in_generate=True)[-1].get_seq_length() == len(streamed) - 1
    )


@METHODS
def test_a_users_processor_runs_once_per_token_between_replays(graphs, method):
    model, lengths = tiny.get_cached_model("llama"), []

    def process(ids, scores):
        lengths.append(ids.shape[1])
        return scores.roll(1, 1).index_fill(1, ids.new_tensor([2]), 99 if ids.shape[1] == 15 else -99)

    arguments = {**tiny.build_batch(model), "max_new_tokens": 30, "logits_processor": [process], "eos_token_id": 2}
    arguments |= method | ({"penalty_alpha": 0.2} if method is CONTRASTIVE else {})
    assert run_seeded(model, **arguments) == run_eagerly(model, **arguments)
    assert lengths == 2 * list(range(9, 16))
    assert graphs.replay_count == 6 + (method is CONTRASTIVE) - cuda_graph.EAGER_RUN_COUNT


def test_a_decoder_reuses_a_graph_for_other_prompts_and_values_and_keeps_max_graphs(graphs):
    model = tiny.get_cached_model("llama")
    decoder = fastdecode.Decoder(model, max_graphs=2)
    calls = [
        (CONTRASTIVE, (9, 4), 1),
        (CONTRASTIVE | {"penalty_alpha": 0.3}, (3, 20), 1),
        ({"do_sample": True, "temperature": 0.5}, (9, 4), 2),
        ({"do_sample": True, "temperature": 2.0, "top_k": 3}, (5, 5), 2),
        ({}, (9, 4), 3),
        (CONTRASTIVE, (9, 4), 4),
    ]
    for method, lengths, capture_count in calls:
        arguments = {**tiny.build_batch(model, lengths), "max_new_tokens": 6, **method}
        assert run_seeded(model, decoder.generate, **arguments) == run_eagerly(model, **arguments)
        assert graphs.capture_count == capture_count


def test_generate_reuses_its_graph_and_sees_every_change_of_the_model(graphs, device):
    model = tiny.build_model("llama").to(device)
    arguments, outputs = {**tiny.build_batch(model), "max_new_tokens": 8}, []

    def check_generate(capture_count):
        outputs.append(run_seeded(model, **arguments))
        assert outputs[-1] == run_seeded(model, model.generate, **arguments)
        assert graphs.capture_count == capture_count

    layer = model.model.layers[0]
    check_generate(1)
    layer.mlp.down_proj.weight.data.neg_()
    check_generate(1)
    layer.mlp.up_proj.weight.data = 3 * layer.mlp.up_proj.weight.data
    check_generate(2)
    layer.self_attn.scaling = 20.0
    check_generate(3)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    wrapper = peft.get_peft_model(model, config).eval()
    check_generate(4)
    with wrapper.disable_adapter():
        check_generate(5)
    assert len({str(output) for output in outputs}) == 5


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_generate_keeps_neither_the_model_nor_the_text_alive(graphs, device, family):
    model = fastdecode.patch(tiny.build_model(family).to(device))
    model.generate(**tiny.build_batch(model), max_new_tokens=6, repetition_penalty=1.2, **CONTRASTIVE)
    ((_, runner),) = runner_cache._pools[model][1]._idle_runners
    assert graphs.capture_count == 1
    assert not any(tensor.any() for tensor in runner.get_cache_tensors())
    references = weakref.ref(model), weakref.ref(model.get_input_embeddings().weight)
    del model, runner
    gc.collect()
    gc.collect()  # the pool is released once the model has been collected
    assert [reference() for reference in references] == [None, None]


def test_threads_never_share_a_graphs_buffers(graphs):
    model = tiny.get_cached_model("gpt2")
    calls = [{**tiny.build_batch(model, seed=seed), "max_new_tokens": 10, **CONTRASTIVE} for seed in range(4)]
    expected, decoder = [run_eagerly(model, **call)[0] for call in calls], fastdecode.Decoder(model)
    if model.device.type == "cpu":
        graphs.capture = lambda function: function  # make_fx is not thread-safe
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda call: decoder.generate(**call).tolist(), calls)) == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a trace has no stream")
def test_two_runners_capture_on_different_streams_after_torchs_pool_wraps_around(device):
    values, captures = torch.ones(2, device=device), []
    for _ in range(2):
        captures.append(capture := cuda_graph.create_capture(device))
        assert capture(lambda: [values + 1])()[0].tolist() == [2, 2]
        for _ in range(31):
            torch.cuda.Stream(device)
    assert captures[0]._stream.stream_id != captures[1]._stream.stream_id


def test_a_model_that_reads_from_the_device_runs_eagerly(graphs, device):
    model = tiny.build_model("dbrx").to(device)  # its experts are not transformers' standard ones
    arguments = {**tiny.build_batch(model), "max_new_tokens": 10, **CONTRASTIVE}
    assert run_seeded(model, **arguments) == run_eagerly(model, **arguments)
    assert graphs.capture_count == 0


def _capture_wrongly(function):
    return lambda: [output + 1 for output in function()]


def _refuse_capture(function):
    raise RuntimeError("capture is unavailable")


@pytest.mark.parametrize("capture", [_capture_wrongly, _refuse_capture])
def test_a_graph_that_fails_its_check_is_not_used(graphs, monkeypatch, capture):
    model, graphs.capture = tiny.get_cached_model("gpt2"), capture
    arguments = {**tiny.build_batch(model, (4,)), "max_new_tokens": 6, "repetition_penalty": 1.5}
    with pytest.warns(RuntimeWarning, match="failed its check") as caught:
        assert run_seeded(model, **arguments) == run_eagerly(model, **arguments)
    assert len(caught) == 1
    pytest.importorskip("triton")
    monkeypatch.setenv("FASTDECODE_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="failed its check"):
        fastdecode.generate(model, **arguments)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_compiled_decoder_gives_the_same_tokens_at_any_length_from_one_graph(family):
    model = tiny.get_cached_model(family)
    decoder, counters = fastdecode.Decoder(model, compile=True), torch._dynamo.utils.counters
    graph_count = counters["stats"]["unique_graphs"]
    for lengths in ((9, 4), (150, 150)):
        arguments = {**tiny.build_batch(model, lengths), "max_new_tokens": 5, **CONTRASTIVE}
        assert run_seeded(model, decoder.generate, **arguments) == run_eagerly(model, **arguments)
    assert counters["stats"]["unique_graphs"] == graph_count + 1


def test_compile_is_refused_where_it_would_do_nothing():
    with pytest.raises(ValueError, match=r"compile=True.*attention interface"):
        fastdecode.Decoder(tiny.get_cached_model("bloom"), compile=True)
