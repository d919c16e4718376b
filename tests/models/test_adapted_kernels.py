"""The kernels for experts, norms and recurrent layers, against float64 formulas and transformers."""

import pytest
import torch

import fastdecode
from fastdecode.cache import recurrent_states
from fastdecode.models.layers import cpu_norms, matmul
from fastdecode.ops.backend import import_cpu_kernels
from tests import tiny
from tests.engine.helpers import collect_tokens, run_transformers
from tests.models import sweep


@pytest.mark.parametrize(("dtype", "is_transposed"), [(torch.bfloat16, False), (torch.float32, True)])
def test_the_grouped_matmul_reads_only_the_selected_experts(device, dtype, is_transposed):
    grouped_matmul = pytest.importorskip("fastdecode_kernels.experts.grouped_matmul")
    generator, expert_ids = torch.Generator().manual_seed(0), torch.tensor([0] * 3 + [2] * 31 + [5])
    inputs, weight = (torch.randn(shape, generator=generator).to(dtype) for shape in ((35, 150), (6, 70, 150)))
    weight[[1, 3, 4]] = torch.nan
    weight = weight.mT.contiguous().mT if is_transposed else weight
    actual = grouped_matmul.compute_grouped_matmul(inputs.to(device), weight.to(device), expert_ids.to(device))
    expected = (weight[expert_ids].double() @ inputs.double()[:, :, None])[..., 0]
    torch.testing.assert_close(actual.cpu(), expected.to(dtype), rtol=8 * torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.filterwarnings("error:.*failed its check")
def test_a_generation_on_the_triton_kernels_for_experts_and_latent_attention(monkeypatch, device):
    pytest.importorskip("triton")
    model = tiny.build_model("deepseek_v3").to(device)
    arguments = tiny.build_batch(model, (3,)) | {"max_new_tokens": 2, "output_logits": True}
    expected = model.generate(**arguments, return_dict_in_generate=True)
    monkeypatch.setenv("FASTDECODE_BACKEND", "triton")
    actual = fastdecode.generate(model, **arguments, return_dict_in_generate=True, speculate=False)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(import_cpu_kernels("matmul") is None, reason="the Numba kernels need Linux and AVX2")
@pytest.mark.parametrize(
    ("family", "kernel_names"),
    [
        ("qwen3_next", {"_convolve_trees", "_scan_trees", "_update_matrices", "_normalize_rows", "_run_gated_experts"}),
        ("nemotron_h", {"_convolve_trees", "_update_matrices", "_multiply_runs_float32"}),
        ("deepseek_v3", {"_absorb_queries", "_expand_values"}),
    ],
)
def test_generations_on_the_numba_kernels_match(monkeypatch, request, family, kernel_names):
    from fastdecode_kernels.cpu import parallel

    monkeypatch.setattr(matmul, "_KERNEL_MIN_ELEMENTS", 1)
    monkeypatch.setattr(cpu_norms, "MIN_KERNEL_SIZE", 1)
    monkeypatch.setattr(recurrent_states, "_MIN_KERNEL_ELEMENTS", 1)
    launched, compile_kernel = set(), parallel._compile_kernel
    monkeypatch.setattr(parallel, "_compile_kernel", lambda f: launched.add(f.__name__) or compile_kernel(f))
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    model = sweep.check_architecture(family, False)
    engine, prompt = fastdecode.Engine(model, speculate=8), list(range(5, 12))
    expected = run_transformers(model, prompt, max_new_tokens=12)
    for _ in range(2):  # the second request has deep drafts, from the first one's output
        assert collect_tokens(engine, [(prompt, fastdecode.DecodingParams(max_new_tokens=12))]) == [expected]
    assert launched >= kernel_names and engine.stats.accepted_draft_token_count > 4
