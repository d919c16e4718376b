import random
import sys

import pytest
import torch

from fastdecode.models.layers import matmul
from fastdecode.ops.backend import import_cpu_kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cpu", ["amd avx2", "amd avx512", "x86", "other"])
@pytest.mark.parametrize("layout", ["out, in", "in, out", "tall", "strided"])
def test_every_matmul_matches_float64_for_any_row_and_thread_count(cpu, layout, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "get_cpu_family", lambda: cpu)
    monkeypatch.setattr(matmul, "_UPCAST_BLOCK_ELEMENTS", 2**9 if layout != "tall" else 2**18)
    torch.manual_seed(0)
    weight = torch.randn(16385 if layout == "tall" else 96, 64).to(dtype)
    weight = {"in, out": weight.t().contiguous().t(), "strided": weight.repeat(1, 2)[:, ::2]}.get(layout, weight)
    for threads, bias in ((1, None), (4, torch.randn(len(weight)).to(dtype))):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        for shape in ((), (1, 1), (2,), (1, 4), (3, 3), (5, 8), (130,)):
            x = torch.randn(*shape, 128).to(dtype)[..., ::2]
            expected = x.double() @ weight.double().t() + (0 if bias is None else bias.double())
            for layer in (matmul.select_matmul([weight], [bias]), matmul.pack_weight(weight.contiguous(), bias)[1]):
                actual = layer(x)
                torch.testing.assert_close(
                    actual, expected.to(dtype), atol=0.1 if dtype.itemsize == 2 else 1e-4, rtol=1e-2
                )
                assert actual.is_contiguous()


@pytest.fixture
def kernels(monkeypatch):
    if import_cpu_kernels("matmul") is None:
        pytest.skip("the Numba kernels need Linux and AVX2")
    monkeypatch.setattr(matmul, "_KERNEL_MIN_ELEMENTS", 1)
    monkeypatch.setattr(matmul, "get_cpu_family", lambda: "amd avx2")
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(matmul, "_select_torch_matmul", lambda weight, bias: None)  # so that a fallback fails
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_cpu_kernels_match_float64_for_any_shape_and_thread_count(kernels, dtype, is_transposed):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        torch.set_num_threads(rng.choice([1, 2, 3]))
        in_features, sizes = rng.choice([1, 2, 7, 64, 203]), rng.choices([1, 2, 4, 50, 131], k=rng.randint(1, 3))
        weights = [torch.randn(size, in_features).to(dtype) for size in sizes]
        weights = [weights[0].t().contiguous().t()] if is_transposed else weights
        biases = [rng.choice([None, torch.randn(len(weight)).to(dtype)]) for weight in weights]
        x = torch.randn(*rng.choice([(), (1,), (1, 4), (2, 3), (31,)]), 2 * in_features).to(dtype)[..., ::2]
        parts = [x.double() @ w.double().t() + (0 if b is None else b) for w, b in zip(weights, biases, strict=True)]
        actual = matmul.select_matmul(weights, biases)(x)
        torch.testing.assert_close(actual, torch.cat(parts, -1).to(dtype), atol=1e-4, rtol=2**-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_many_rows_match_float64_across_blocks_and_beside_nan(kernels, dtype, is_transposed):
    torch.manual_seed(0)
    for thread_count, row_count, in_features, out_features in (
        (1, 48, 5, 259),
        (2, 47, 2051, 530),
        (3, 157, 700, 801),
        (3, 25, 1024, 2),
    ):
        torch.set_num_threads(thread_count)
        weight, x = torch.randn(out_features, in_features).to(dtype), torch.randn(row_count, in_features).to(dtype)
        x[-1, 0] = torch.nan
        actual = matmul.select_matmul([weight.t().contiguous().t() if is_transposed else weight], [None])(x)
        expected = (x.double() @ weight.double().t()).to(dtype)
        torch.testing.assert_close(actual, expected, atol=3e-4, rtol=torch.finfo(dtype).eps * 4, equal_nan=True)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_row_gets_the_same_bits_in_a_small_batch_even_beside_nan(kernels, is_transposed):
    weight, x = torch.randn(100, 100), torch.randn(7, 100)
    multiply = matmul.select_matmul([weight.t() if is_transposed else weight], [None])
    x[6, 0] = torch.nan
    output = multiply(x)
    assert output[6].isnan().all() and output[:6].equal(torch.stack([multiply(row) for row in x[:6]]))


def test_an_input_that_does_not_fit_the_weights_raises():
    multiply = matmul.select_matmul([torch.randn(512, 512)], [None])
    for x in (torch.randn(2, 256), torch.randn(2, 512).double()):
        with pytest.raises(RuntimeError):
            multiply(x)


def test_kernels_that_cannot_be_imported_warn_and_are_not_used(kernels, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    monkeypatch.setitem(sys.modules, "fastdecode_kernels.cpu.matmul", None)
    with pytest.warns(RuntimeWarning, match="Numba kernels cannot be loaded .ModuleNotFoundError"):
        assert import_cpu_kernels.__wrapped__("matmul") is None
