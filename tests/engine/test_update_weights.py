import asyncio
import copy
import gc
import warnings
import weakref

import peft
import pytest
import torch

import fastdecode
from fastdecode import LLM, AsyncEngine, Decoder, DecodingParams, Engine
from fastdecode.engine.async_engine import EngineClosed
from fastdecode.models.layers import fused, matmul
from tests import tiny, tracing
from tests.engine import helpers

pytestmark = pytest.mark.filterwarnings("error:.*weights have changed", "error:.*failed its check")

PROMPT = helpers.build_prompt(20)
PARAMS = DecodingParams(max_new_tokens=4, logprobs=0, prompt_logprobs=0)
LONG_PARAMS = DecodingParams(max_new_tokens=12)
FAMILIES = "gpt2 llama qwen3 gemma3_text opt gpt_neox gpt_oss deepseek_v3 qwen3_5_text gemma4".split()


@torch.no_grad()
def perturb_weights(model, seed=1):
    """Changes every trainable parameter in place."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


def compute_engine_logprobs(engine):
    [updates] = helpers.collect_updates(engine, [(PROMPT, PARAMS)])
    logprobs = updates[0].prompt_logprobs + [entry for update in updates for entry in update.logprobs]
    return helpers.join_tokens(updates), [entry.logprob for entry in logprobs]


def assert_engine_matches(engine, model):
    output_ids, actual = compute_engine_logprobs(engine)
    token_ids = PROMPT + output_ids
    expected = helpers.compute_logits(model, token_ids)[:-1].log_softmax(1)
    assert actual == pytest.approx(expected[range(len(expected)), token_ids[1:]].tolist(), abs=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_updated_engine_equals_a_new_one(device, family):
    model = tiny.build_model(family).to(device)
    engine = Engine(model, speculate=False)  # drafts depend on earlier requests, and change the rounding
    old_logprobs = compute_engine_logprobs(engine)
    engine.update_weights(perturb_weights(model))
    assert compute_engine_logprobs(engine) == compute_engine_logprobs(Engine(model, speculate=False)) != old_logprobs


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("layout", ["numba", "blocked", "onednn", "plain"])
def test_an_update_reaches_every_cpu_layout(monkeypatch, family, layout):
    monkeypatch.setattr(matmul, "get_cpu_family", lambda: {"onednn": "x86", "plain": "other"}.get(layout, "amd avx2"))
    if layout == "numba":
        monkeypatch.setattr(matmul, "_KERNEL_MIN_ELEMENTS", 1)
    model = tiny.build_model(family, tie_word_embeddings=True, **tiny.FUSED_LAYER_OVERRIDES[family])
    engine = Engine(model)
    compute_engine_logprobs(engine)
    engine.update_weights(perturb_weights(model).named_parameters())  # which omits the tied LM head
    assert_engine_matches(engine, model)


def test_an_update_reaches_the_fused_triton_layers(device, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("FASTDECODE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fused, "should_use_triton", lambda device: True)
    monkeypatch.setattr(fused, "verify_kernel", lambda *_: True)
    monkeypatch.setattr(fused, "DTYPES", (torch.float32,))
    model = tiny.build_model("llama", num_hidden_layers=1, tie_word_embeddings=True).to(device)
    engine = Engine(model)
    assert fastdecode.explain(engine).fused_kernels
    engine.update_weights(perturb_weights(model))
    assert_engine_matches(engine, model)


def test_graphs_are_kept_and_see_the_update(device, monkeypatch):
    monkeypatch.setattr(matmul, "get_cpu_family", lambda: "other")  # a trace cannot hold oneDNN's tensors
    graphs, model = tracing.GraphCounter(monkeypatch), tiny.build_model("llama").to(device)
    engine = Engine(model, speculate=False)
    helpers.collect_tokens(engine, [(PROMPT, LONG_PARAMS)])
    capture_count, replay_count = graphs.capture_count, graphs.replay_count
    engine.update_weights(perturb_weights(model))
    expected = helpers.run_transformers(model, PROMPT, max_new_tokens=12)
    assert helpers.collect_tokens(engine, [(PROMPT, LONG_PARAMS)]) == [expected]
    assert graphs.capture_count == capture_count > 0 and graphs.replay_count > replay_count


def test_a_compiled_wrapper_is_unwrapped():
    model = tiny.build_model("llama")
    engine = Engine(model)
    engine.update_weights(torch.nn.DataParallel(torch.compile(perturb_weights(model))))
    assert_engine_matches(engine, model)


def test_one_tensor_can_be_updated_and_is_cast():
    model = tiny.build_model("llama")
    engine, name = Engine(model), "model.layers.1.self_attn.k_proj.weight"
    engine.update_weights({name: model.get_parameter(name).data.neg_().double()})
    assert_engine_matches(engine, model)


@pytest.mark.parametrize("family", ["qwen2", "lfm2"])  # with a sliding window's pool, and with saved recurrent states
def test_the_prefix_cache_is_cleared(family):
    model = tiny.build_model(family)
    llm = LLM(model)
    assert [llm.generate(PROMPT, LONG_PARAMS)[0].cached_token_count for _ in range(2)] == [0, 16]
    llm.update_weights(perturb_weights(model))
    for cached_token_count in 0, 16:
        [result] = llm.generate(PROMPT, LONG_PARAMS)
        assert result.cached_token_count == cached_token_count
        assert result.outputs[0].token_ids == helpers.run_transformers(model, PROMPT, max_new_tokens=12)


@pytest.mark.parametrize("is_asynchronous", [False, True])
@pytest.mark.parametrize("step_count", [1, 3, 5])
def test_running_requests_continue_on_the_new_weights(monkeypatch, step_count, is_asynchronous):
    model = tiny.build_model("llama")
    engine, old_model = Engine(model, prefill_chunk=16, max_batch=3), copy.deepcopy(model)
    monkeypatch.setattr(type(engine._runner), "is_asynchronous", is_asynchronous)
    requests = [
        ([5, 6], DecodingParams(max_new_tokens=step_count)),  # its last token may be in flight
        ([7], DecodingParams(max_new_tokens=9, penalty_alpha=0.6)),
        (PROMPT * 2, DecodingParams(max_new_tokens=9, prompt_logprobs=0)),
        (PROMPT, LONG_PARAMS),
    ]
    request_ids = [engine.add(*request) for request in requests]
    updates = [update for _ in range(step_count) for update in engine.step()]
    engine.update_weights(perturb_weights(model))
    old_count = len(updates) + len(engine._output_processor._updates)
    while engine.has_work:
        updates += engine.step()
    for request_id, (prompt, params) in zip(request_ids, requests, strict=True):
        parts = updates[:old_count], updates[old_count:]
        old_ids, new_ids = (helpers.join_tokens(u for u in part if u.request_id == request_id) for part in parts)
        remainder = params.replace_unchecked(max_new_tokens=params.max_new_tokens - len(old_ids))
        assert old_ids == helpers.run_alone(old_model, [(prompt, params)])[0][: len(old_ids)]
        assert new_ids == helpers.run_alone(model, [(prompt + old_ids, remainder)])[0]
    index, update = next(item for item in enumerate(updates) if item[1].prompt_logprobs)
    expected = helpers.compute_logits(old_model if index < old_count else model, PROMPT)[0].log_softmax(0)[PROMPT[1]]
    assert update.prompt_logprobs[0].logprob == pytest.approx(expected.item(), abs=1e-4)
    helpers.assert_no_block_is_held(engine)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("invalid_pair", "message"),
    [
        (("model.norm.weights", torch.ones(32)), "closest name is 'model.norm.weight'"),
        ((NORM, torch.ones(1)), r"shape \[32\], got \[1\]"),
        ((NORM, torch.ones(32, dtype=torch.int8)), "floating-point dtype"),
        ((NORM, torch.ones(32, device="meta")), "with data"),
        ((NORM, [1.0] * 32), "got list"),
        (("lm_head.weight", torch.ones(96, 32)), "two tensors named"),
        (("model.layers.0.mlp.up_proj.lora_A.default.weight", torch.ones(1)), "pass the PEFT model"),
        (torch.ones(32), "must be a .name, tensor. pair"),
    ],
)
def test_an_invalid_pair_changes_nothing(invalid_pair, message):
    model = tiny.get_cached_model("llama")
    engine = Engine(model)
    with pytest.raises((ValueError, TypeError), match=message):
        engine.update_weights(iter([("lm_head.weight", torch.zeros(96, 32)), invalid_pair]))
    assert_engine_matches(engine, model)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_hidden_layers": 1}, "lacks 9"),
        ({"num_hidden_layers": 3}, "no weight named"),
        ({"vocab_size": 97}, "shape"),
    ],
)
def test_a_model_of_another_size_changes_nothing(overrides, message):
    model = tiny.get_cached_model("llama")
    engine = Engine(model)
    with pytest.raises(ValueError, match=message):
        engine.update_weights(perturb_weights(tiny.build_model("llama", **overrides)))
    with pytest.raises(ValueError, match="is empty"):
        engine.update_weights(iter(()))
    assert_engine_matches(engine, model)


ADAPTERS = {
    "lora": {"target_modules": "all-linear"},
    "dora": {"target_modules": ["v_proj"], "use_dora": True},
    "tied embedding": {"target_modules": ["embed_tokens"]},
    "saved modules": {"target_modules": ["q_proj"], "modules_to_save": ["norm"]},
}


def add_adapter(model, **options):
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).eval()


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize("starts_adapted", [False, True])
def test_an_active_adapter_is_merged_and_its_model_is_unchanged(name, starts_adapted):
    model = tiny.build_model("llama", tie_word_embeddings=name == "tied embedding")
    base_engine, adapted = Engine(model), perturb_weights(add_adapter(model, **ADAPTERS[name]))
    engine = Engine(adapted) if starts_adapted else base_engine
    state_dict = copy.deepcopy(perturb_weights(adapted, seed=2).state_dict())
    engine.update_weights(adapted)
    torch.testing.assert_close(adapted.state_dict(), state_dict, rtol=0, atol=0)
    assert_engine_matches(engine, adapted)


def test_a_disabled_merged_or_switched_adapter_applies_as_in_the_model():
    adapted = perturb_weights(add_adapter(tiny.build_model("gpt2"), target_modules=["c_attn"]))
    engine = Engine(adapted)
    assert_engine_matches(engine, adapted)
    with adapted.disable_adapter():
        engine.update_weights(adapted)
        assert_engine_matches(engine, adapted)
    adapted.add_adapter("other", peft.LoraConfig(target_modules=["c_fc"], init_lora_weights=False, fan_in_fan_out=True))
    for change_model in (lambda: adapted.set_adapter("other"), adapted.merge_adapter):
        change_model()
        engine.update_weights(adapted.eval())
        assert_engine_matches(engine, adapted)


def test_trainable_tokens_are_merged():
    model = tiny.build_model("llama", tie_word_embeddings=True)
    engine = Engine(model)
    engine.update_weights(adapted := perturb_weights(add_adapter(model, trainable_token_indices=PROMPT[:3])))
    assert_engine_matches(engine, adapted)


def test_activated_lora_is_rejected_and_changes_nothing():
    model = tiny.get_cached_model("llama")
    engine, options = Engine(model), {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}
    with pytest.raises(ValueError, match="cannot be merged"):
        engine.update_weights(add_adapter(perturb_weights(copy.deepcopy(model)), **options))
    assert_engine_matches(engine, model)


@pytest.mark.parametrize("family", ["llama", "lora", "t5", "mamba", "gpt_neo"])
def test_a_decoder_is_updated_on_every_path(family):
    model = tiny.build_model("llama" if family == "lora" else family, seq2seq=family == "t5")
    model = add_adapter(model) if family == "lora" else model
    decoder, arguments = Decoder(model), tiny.build_batch(model, (6,)) | {"max_new_tokens": 3, "output_logits": True}
    for seed, get_weights in enumerate([lambda: model, model.named_parameters]):
        perturb_weights(model, seed)
        decoder.update_weights(get_weights())
        actual, expected = (source.generate(**arguments, return_dict_in_generate=True) for source in (decoder, model))
        torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
    if family == "lora":
        with model.disable_adapter(), pytest.raises(ValueError, match="adapter unmerged"):
            decoder.update_weights(model)


def test_the_async_engine_updates_between_steps():
    model = tiny.build_model("llama")

    async def run():
        async with AsyncEngine(model) as engine:
            with pytest.raises(ValueError, match="no weight named"):
                await engine.update_weights({"a": torch.ones(1)})
            await engine.update_weights(perturb_weights(model))
            updates = [update async for update in engine.generate(PROMPT, LONG_PARAMS)]
        with pytest.raises(EngineClosed):
            await engine.update_weights(model)
        return helpers.join_tokens(updates)

    assert asyncio.run(run()) == helpers.run_transformers(model, PROMPT, max_new_tokens=12)


def run_optimizer_step(model, **options):
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1e-6, **options).step()


CHANGES = {
    "optimizer": run_optimizer_step,
    "fused optimizer": lambda model: run_optimizer_step(model, fused=True),  # it increments no version counter
    "one element": lambda model: model.lm_head.weight.detach()[3, 4].zero_(),
    "new adapter": add_adapter,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("owner_type", [LLM, Decoder])
def test_a_change_without_an_update_warns_once(owner_type, change):
    model = tiny.build_model("llama")
    owner = owner_type(model)

    def generate_token():
        if owner_type is LLM:
            return owner.generate([[5], [6]], DecodingParams(max_new_tokens=1))
        return owner.generate(torch.tensor([[5]]), max_new_tokens=1)

    owner.update_weights(perturb_weights(model))
    generate_token()
    owner.update_weights(perturb_weights(model).state_dict())
    generate_token()
    CHANGES[change](model)
    with pytest.warns(UserWarning, match="Call update_weights") as caught:
        generate_token()
        generate_token()
    assert len(caught) == 1


def test_a_fused_optimizer_step_on_an_adapter_warns():
    adapted = add_adapter(tiny.build_model("llama"), target_modules="all-linear")
    engine = Engine(adapted)
    run_optimizer_step(adapted, fused=True)
    with pytest.warns(UserWarning, match="Call update_weights"):
        engine.add([5])


def test_converting_or_deleting_the_source_model_is_not_a_change():
    model = tiny.build_model("llama")
    engine, reference = Engine(model, speculate=False), weakref.ref(model.lm_head.weight)
    expected = compute_engine_logprobs(engine)
    model.bfloat16()
    assert compute_engine_logprobs(engine) == expected
    del model
    gc.collect()
    assert reference() is None and compute_engine_logprobs(engine) == expected
