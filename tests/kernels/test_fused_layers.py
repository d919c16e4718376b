"""The fused layer stack against transformers, for every model type that it implements."""

import collections
import copy
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton

import fastdecode
from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.layers import autotune, fused, layouts
from fastdecode.models.snapshot import create_snapshot
from fastdecode_kernels.layers import stack
from tests import tiny, tracing
from tests.kernels.attention_reference import build_metadata, get_slots, make_chain, make_tree

PROMPT_LENGTHS = (13, 2)


@pytest.fixture(autouse=True)
def use_kernels(monkeypatch, request, tmp_path):
    """Also in float32, where a wrong formula cannot hide in rounding errors. Tuning would compile every candidate."""
    monkeypatch.setenv("FASTDECODE_BACKEND", "triton")
    monkeypatch.setenv("FASTDECODE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fused, "DTYPES", (*fused.DTYPES, torch.float32))
    if "tuned" not in request.node.name:
        monkeypatch.setattr(autotune, "_search_candidates", lambda candidates, measure: dict.fromkeys(candidates, 0))
    with torch.no_grad():
        yield


def build_model(model_type, device, dtype=torch.float32, **overrides):
    return tiny.build_model(model_type, **tiny.FUSED_LAYER_OVERRIDES.get(model_type, {}) | overrides).to(device, dtype)


def draw_rows(model):
    """For each row: its tree, its prompt and the token ids of its nodes."""
    generator = torch.Generator().manual_seed(0)
    trees = [make_tree(length, 5, seed=length) for length in PROMPT_LENGTHS]
    token_ids = [torch.randint(tiny.VOCAB_SIZE, (tree.context_length + 5,), generator=generator) for tree in trees]
    return [
        (tree, *ids.to(model.device).split([tree.context_length, 5]))
        for tree, ids in zip(trees, token_ids, strict=True)
    ]


def compute_fused_logits(model, causal_lm=None):
    """Prefills two prompts in one pass. Returns the logits of a second, padded pass over a tree for each."""
    causal_lm, device = causal_lm or CausalLM(model), model.device
    trees, prompts, nodes = zip(*draw_rows(model), strict=True)
    decode, slot_count = build_metadata(trees, [], device, padding=2)
    prefill, _ = build_metadata([], [make_chain(0, length) for length in PROMPT_LENGTHS], device)
    slots = [get_slots(table, 0, length) for table, length in zip(decode.block_tables, PROMPT_LENGTHS, strict=True)]
    prefill = prefill._replace(block_tables=decode.block_tables, slots=torch.cat(slots))
    layer = causal_lm.cache_spec.layers[0]
    shape = (len(causal_lm.windows), 2, layer.head_count, slot_count, layer.head_size)
    caches = torch.full(shape, torch.nan, dtype=model.dtype, device=device)
    for metadata, token_ids in ((prefill, torch.cat(prompts)), (decode, torch.cat([*nodes, nodes[0][:2]]))):
        attention = types.SimpleNamespace(get_layer=lambda index, metadata=metadata: (*caches[index], metadata))
        hidden_states = causal_lm.forward(token_ids, metadata.positions, attention)  # other layers would call it
    return causal_lm.lm_head(hidden_states[:-2]).float()


def compute_transformers_logits(model):
    """Each node's whole sequence, without a cache."""
    sequences = [torch.cat([prompt, nodes[path]]) for tree, prompt, nodes in draw_rows(model) for path in tree.paths]
    return torch.stack([model(sequence[None], use_cache=False).logits[0, -1] for sequence in sequences]).float()


def assert_matches_transformers(logits, model):
    torch.testing.assert_close(logits, compute_transformers_logits(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", [name for name, layout in layouts.LAYOUTS.items() if not layout.is_cpu_only])
def test_logits_match_transformers(device, model_type):
    model = build_model(model_type, device)
    assert_matches_transformers(compute_fused_logits(model), model)


@pytest.mark.parametrize(
    ("model_type", "dtype", "outlier"),
    [
        ("llama", torch.bfloat16, 0),
        ("qwen3", torch.float16, 2e4),
        ("gemma3_text", torch.bfloat16, 2e4),
        ("gpt2", torch.float16, 0),
    ],
)
def test_16_bit_error_is_within_15_percent_of_transformers(device, model_type, dtype, outlier):
    model = build_model(model_type, device, dtype, tie_word_embeddings=False)
    model.get_input_embeddings().weight[::7, 3] += outlier / getattr(
        model.get_input_embeddings(), "scalar_embed_scale", 1
    )
    expected = compute_transformers_logits(copy.deepcopy(model).float())
    fused_error = (compute_fused_logits(model) - expected).square().mean().sqrt()
    assert fused_error <= 1.15 * (compute_transformers_logits(model) - expected).square().mean().sqrt()


def test_the_unwritten_padding_of_a_prefill_reaches_no_result(device, monkeypatch):
    model, launch_attention = build_model("llama", device), stack._launch_attention
    tracing.enable_overlapped_steps(model, monkeypatch)

    def poison_padding(layer, qkv, rotary_table, cache, *arguments):
        output = launch_attention(layer, qkv, rotary_table, cache, *arguments)
        return output.masked_fill(cache[2].subtree_ends[:, None] == 0, torch.nan)

    decoder, batch = fastdecode.Decoder(model, speculate=False), tiny.build_batch(model, (5,))
    arguments = {**batch, "max_new_tokens": 2, "penalty_alpha": 0.6, "top_k": 2}
    with monkeypatch.context() as torch_backend:
        torch_backend.setenv("FASTDECODE_BACKEND", "torch")
        expected = fastdecode.Decoder(model, max_graphs=0).generate(**arguments)
    monkeypatch.setattr(stack, "_launch_attention", poison_padding)
    assert decoder.generate(**arguments).equal(expected)


def test_in_place_weight_updates_are_visible(device):
    model = build_model("phi3", device)
    causal_lm = CausalLM(model)
    for parameter in model.parameters():
        parameter.mul_(0.8)
    assert_matches_transformers(compute_fused_logits(model, causal_lm), model)


def test_packed_linear_layers(device, monkeypatch):
    monkeypatch.setattr("fastdecode.models.layers.matmul.is_onednn_supported", lambda dtype: False)  # as on a GPU
    model = build_model("llama", device)
    assert_matches_transformers(compute_fused_logits(model, CausalLM(create_snapshot(model))), model)


def test_a_llama_layer_is_five_launches(device, monkeypatch):
    model = build_model("llama", device)
    compute_fused_logits(model)  # runs the self-tests
    launch_counts, get_launcher = collections.Counter(), triton.KernelInterface.__getitem__

    def count_launch(kernel, grid):
        launch_counts[kernel.fn.__name__] += 1
        return get_launcher(kernel, grid)

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", count_launch)
    compute_fused_logits(model)  # two passes of two layers, and the head
    expected = {"linear_kernel": 2 * 2 * 4 + 1, "paged_attention_kernel": 2 * 2}
    assert launch_counts == expected | {"add_norm_kernel": 2 * 2, "rotary_table_kernel": 2}


def test_other_models_keep_their_modules(device):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(
        build_model("llama", device), peft.LoraConfig(target_modules=["v_proj"])
    ).get_base_model()
    others = [build_model("llama", device, hidden_act="tanh"), build_model("llama", device, torch.float64)]
    for model in (adapted, *others, build_model("granite", device)):
        assert CausalLM(model).fused_layers is None


def test_a_wrong_result_fails_the_self_test(device, monkeypatch):
    monkeypatch.setitem(layouts.ACTIVATIONS, "GELUActivation", "relu")
    model = build_model("olmo2", device, torch.bfloat16, hidden_act="gelu")
    embeddings = torch.zeros(1, model.config.hidden_size, dtype=model.dtype, device=device)
    with pytest.raises(RuntimeError, match=r"fused layers \(olmo2 .* differs from PyTorch's"):
        CausalLM(model).fused_layers.accepts_inputs(embeddings)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="Triton's interpreter is neither thread-safe nor timed")
def test_threads_and_streams_share_a_tuned_model(device, tmp_path):
    model = build_model("llama", device, torch.bfloat16, hidden_size=1024, intermediate_size=2048)
    for weight in model.parameters():
        weight.mul_(0.2 if weight.dim() > 1 else 1.0)
    causal_lm = CausalLM(model)
    expected = compute_fused_logits(model, causal_lm)
    assert len(list(tmp_path.glob("autotune/*.json"))) == 3  # the tiles, the choice of stack, and the head
    torch.cuda.synchronize()

    def compute_on_new_stream(_):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            return compute_fused_logits(model, causal_lm).cpu()

    with ThreadPoolExecutor(4) as executor:
        assert all(logits.equal(expected.cpu()) for logits in executor.map(compute_on_new_stream, range(16)))


@pytest.mark.parametrize(
    ("model_type", "settings"), [("llama", {"penalty_alpha": 0.6, "top_k": 3}), ("gemma2", {"do_sample": False})]
)
def test_generation_gives_the_tokens_of_the_pytorch_path(device, monkeypatch, model_type, settings):
    model = build_model(model_type, device)
    arguments = tiny.build_batch(model, lengths=(12, 4)) | settings | {"max_new_tokens": 7}
    route = fastdecode.explain(model, **settings)
    assert route.fused_kernels
    assert "with fused kernels" in str(route)
    with mock.patch.object(stack, "run_stack", wraps=stack.run_stack) as run_stack:
        actual = fastdecode.generate(model, **arguments)
    assert run_stack.call_count >= 4  # on a GPU, later steps are graph replays
    monkeypatch.setenv("FASTDECODE_BACKEND", "torch")
    assert not fastdecode.explain(model, **settings).fused_kernels
    assert actual.tolist() == fastdecode.generate(model, **arguments).tolist()
