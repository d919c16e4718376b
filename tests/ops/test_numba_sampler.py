"""The Numba sampler on long rows against the NumPy one, and its uniforms against torch's generator."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from fastdecode import ops
from fastdecode.ops import noise
from fastdecode.ops.backend import import_cpu_kernels
from tests.ops.reference import limit_examples, pack_bitmask, sample_normal
from tests.ops.test_filtering import DISTRIBUTIONS, FILTERS

pytestmark = [
    pytest.mark.skipif(import_cpu_kernels("sampling") is None, reason="the Numba kernels need Linux and AVX2"),
    pytest.mark.filterwarnings("error:.*failed its check"),
]


@pytest.fixture
def three_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


@limit_examples(25)
@given(seed=st.integers(0, 2**64 - 1), draws=st.lists(st.tuples(st.integers(0, 700), st.integers(1, 5000)), max_size=4))
def test_uniforms_and_generator_state_match_torch_at_any_stream_position(seed, draws):
    actual, expected = (torch.Generator().manual_seed(seed) for _ in range(2))
    for skipped_count, count in [*draws, (0, 312), (1, 312)]:
        for generator in (actual, expected):
            torch.rand(skipped_count, generator=generator)  # one word each, so that pairs straddle blocks
            torch.randn(skipped_count % 2, generator=generator)  # leaves a cached normal in the state
        noise._load_uniform_kernel()(uniforms := torch.empty(count, dtype=torch.float64), actual)
        assert uniforms.equal(torch.rand(count, dtype=torch.float64, generator=expected))
        assert actual.get_state().equal(expected.get_state())


def test_concurrent_use_of_the_generator_is_not_undone(monkeypatch):
    kernels, generator = import_cpu_kernels("mersenne_twister"), torch.Generator().manual_seed(0)
    monkeypatch.setattr(kernels, "launch_kernel", lambda *_, **__: generator.manual_seed(1))
    kernels.fill_uniforms(uniforms := torch.empty(9, dtype=torch.float64), generator)
    assert uniforms.equal(torch.rand(9, dtype=torch.float64, generator=torch.Generator().manual_seed(1)))


@limit_examples(12)
@given(
    rows=st.lists(st.tuples(st.sampled_from(list(DISTRIBUTIONS)), FILTERS), min_size=4, max_size=7),
    vocab_size=st.sampled_from([4096, 20001]),
    is_masked=st.booleans(),
    seed=st.integers(0, 10**6),
)
def test_tokens_match_the_numpy_sampler(three_threads, rows, vocab_size, is_masked, seed):
    (shapes, settings), normals = zip(*rows, strict=True), sample_normal(len(rows), vocab_size, seed=seed)
    logits = torch.stack([DISTRIBUTIONS[shape](row) for shape, row in zip(shapes, normals, strict=True)])
    filters = {name: torch.tensor([row[name] for row in settings]) for name in settings[0]}
    filters["typical_p"] = torch.where(torch.arange(len(rows)) == 1, 0.5, 1.0)
    filters["token_bitmask"] = pack_bitmask(normals.flip(1) > 0) if is_masked else None
    seeds, results = torch.arange(len(rows)) * 2**61 + seed, []
    for backend in ("auto", "torch"):
        generator = torch.Generator().manual_seed(seed)
        seeded_tokens = ops.sample(logits, **filters, seeds=seeds, offsets=seeds.flip(0), backend=backend)
        tokens = ops.sample(logits, **filters, generator=generator, backend=backend)
        results.append((seeded_tokens.tolist(), tokens.tolist(), generator.get_state().tolist()))
    assert results[0] == results[1]


def test_trace_draws_new_noise_at_each_replay():
    logits = sample_normal(2, 5000)
    graph = make_fx(lambda batch: ops.sample(batch, top_k=50))(logits)
    torch.manual_seed(0)
    tokens = [graph(logits).tolist() for _ in range(3)]
    torch.manual_seed(0)
    assert tokens == [ops.sample(logits, top_k=50, backend="torch").tolist() for _ in range(3)]
