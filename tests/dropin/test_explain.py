"""`explain` on models, decoders and engines, and the work that `generate` does before decoding."""

import asyncio

import pytest
import torch

import fastdecode
from fastdecode.models.compat import torch_internals
from tests import tiny

METHODS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_p": 0.9},
    "contrastive": {"penalty_alpha": 0.6, "top_k": 4},
}


@pytest.mark.parametrize(("family", "tuned_layers"), [("llama", True), ("gpt2", True), ("gemma2", False)])
@pytest.mark.parametrize("wrapper", [lambda model: model, fastdecode.Decoder, fastdecode.Engine])
def test_the_route_says_whether_the_tuned_layers_run(wrapper, family, tuned_layers):
    model = tiny.get_cached_model(family)
    target, path = wrapper(model), "shared cache with tuned layers" if tuned_layers else "shared cache"
    for strategy, settings in METHODS.items():
        route = fastdecode.explain(target, **settings)
        assert (route.strategy, route.path, route.tuned_layers) == (strategy, "shared cache", tuned_layers)
        assert str(route) == f"{strategy}: {path}, because {type(model).__name__} supports it"


@pytest.mark.parametrize("settings", [{}, {"output_hidden_states": True}, {"use_cache": False}])
def test_transformers_layers_run_exactly_when_the_route_has_no_tuned_layers(settings, monkeypatch):
    model, calls = tiny.get_cached_model("llama"), []
    mlp_class = type(model.model.layers[0].mlp)
    monkeypatch.setattr(mlp_class, "__call__", lambda self, x: calls.append(x) or self.forward(x))
    fastdecode.generate(model, **tiny.build_batch(model), max_new_tokens=2, **settings)
    assert fastdecode.explain(model, **settings).tuned_layers == (not calls) == (not settings)


def test_a_decoder_is_explained_by_its_snapshot():
    model = tiny.build_model("llama")
    decoder = fastdecode.Decoder(model)
    model.model.norm.register_forward_hook(lambda module, args, output: output)
    assert [fastdecode.explain(target).path for target in (model, decoder)] == ["transformers", "shared cache"]
    with torch.autocast("cpu", torch.bfloat16):
        assert fastdecode.explain(decoder).reason == "autocast is enabled"


def test_an_engine_takes_decoding_params():
    engine = fastdecode.Engine(tiny.get_cached_model("llama"))
    params = fastdecode.DecodingParams(penalty_alpha=0.6)
    assert fastdecode.explain(engine, params).strategy == "contrastive"
    assert fastdecode.explain(engine, penalty_alpha=0.6, top_k=1).strategy == "greedy"
    with pytest.raises(TypeError, match="num_beams"):
        fastdecode.explain(engine, num_beams=2)
    with pytest.raises(TypeError, match="one DecodingParams"):
        fastdecode.explain(engine, params, top_k=3)

    async def explain_async_engine():
        async with fastdecode.AsyncEngine(engine) as async_engine:
            return fastdecode.explain(async_engine, params)

    assert asyncio.run(explain_async_engine()) == fastdecode.explain(engine, params)


def test_generate_traverses_the_modules_once_and_a_decoder_never(monkeypatch):
    model, roots, iterate_modules = tiny.get_cached_model("llama"), [], torch_internals.iterate_modules
    decoder, arguments = fastdecode.Decoder(model), tiny.build_batch(model) | {"max_new_tokens": 2}
    monkeypatch.setattr(torch_internals, "iterate_modules", lambda root: roots.append(root) or iterate_modules(root))
    assert decoder.generate(**arguments).equal(fastdecode.generate(model, **arguments))
    assert roots == [model]
