"""Local replacements for Hub kernels, which transformers applies through the real `kernels` package."""

import pytest
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.utils import is_kernels_available


class RMSNormKernel(nn.Module):
    def forward(self, hidden_states):
        return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class SiLUKernel(nn.Module):
    def forward(self, input):
        return input * input.sigmoid()


class SwiGLUKernel(nn.Module):
    """Like a fused kernel, it accesses the weights of its linear layers directly."""

    def forward(self, x):
        gate, up = F.linear(x, self.gate_proj.weight), F.linear(x, self.up_proj.weight)
        return F.linear(F.silu(gate) * up, self.down_proj.weight)


class LocalRepository:
    def __init__(self, layer_class):
        self.layer_class, self.layer_name = layer_class, layer_class.__name__

    def load(self):
        return self.layer_class


def load_with_kernels(checkpoint):
    """Loads `checkpoint` in float32 on the CPU with hub kernels, which is transformers' default on a GPU."""
    if not is_kernels_available():
        pytest.skip("needs a version of the kernels package that this transformers supports")
    import kernels

    layers = {"RMSNorm": RMSNormKernel, "SiLU": SiLUKernel, "TestSwiGLU": SwiGLUKernel}
    with kernels.use_kernel_mapping({name: {"cpu": LocalRepository(layer)} for name, layer in layers.items()}):
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32", use_kernels=True)
    assert model.model.norm.forward.__func__ is RMSNormKernel.forward
    return model
