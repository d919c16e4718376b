"""The private names of torch that the models and the runtime use."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

_MUTABLE_DICTS = (
    "_parameters",
    "_buffers",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def iterate_modules(module: nn.Module) -> Iterator[nn.Module]:
    """A faster `module.modules()`, which builds no names and does not remove duplicates."""
    pending: list[nn.Module | None] = [module]
    while pending:
        if (current := pending.pop()) is not None:
            yield current
            pending += current._modules.values()


def is_leaf(module: nn.Module) -> bool:
    return not module._modules


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def map_forward_pre_hooks(module: nn.Module, transform: Callable[[Any], Any]) -> None:
    for key, hook in module._forward_pre_hooks.items():
        module._forward_pre_hooks[key] = transform(hook)


def get_instance_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The function of `module.forward` if that is an instance attribute bound to `module`, and otherwise None."""
    method: Any = vars(module).get("forward")
    return method.__func__ if getattr(method, "__self__", None) is module else None


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper."""
    return module._modules.get("_orig_mod") or module


def shallow_copy(module: nn.Module, copy_child: Callable[[nn.Module], Any] = lambda child: child) -> Any:
    """A module that shares the tensors of `module`, has separate attribute dicts, and maps its children."""
    clone = object.__new__(type(module))
    state = vars(clone)
    state.update(vars(module))
    for name in _MUTABLE_DICTS:
        state[name] = state[name].copy()
    state["_modules"] = {name: None if child is None else copy_child(child) for name, child in module._modules.items()}
    if "rope_type" in state:  # dynamic RoPE and LongRoPE update their buffers in place
        state["_buffers"] = tree_map_only(Tensor, Tensor.clone, state["_buffers"])
    return clone


def is_dispatch_mode_active() -> bool:
    """Whether a `TorchDispatchMode` is active on this thread."""
    return _get_current_dispatch_mode() is not None


def concatenate_trees(trees: list[Any], dim: int) -> Any:
    """Concatenates the corresponding tensors of pytrees that have the same structure."""
    return tree_map(lambda *leaves: torch.cat(leaves, dim) if isinstance(leaves[0], Tensor) else leaves[0], *trees)


def is_onednn_supported(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_onednn_weight(weight: Tensor) -> Tensor:
    """An opaque copy of `weight` [out, in] in oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)  # a batch size hint; 1 selects a slow layout


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def stall_stream(seconds: float) -> None:
    """Keeps the current CUDA stream busy for about `seconds`, at a clock of 2 GHz. The host does not wait."""
    torch.cuda._sleep(int(seconds * 2e9))


def get_own_tensors(module: nn.Module) -> list[Tensor]:
    """The parameters and buffers of `module`, without those of its children."""
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def get_own_parameters(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module._parameters.values() if tensor is not None]


def get_tensor_version(tensor: Tensor) -> int:
    """The counter that most in-place operations increment. An inference tensor has none."""
    return 0 if tensor.is_inference() else tensor._version


def compute_cpu_attention_with_lse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """SDPA's CPU kernel, which also returns each query's log-sum-exp [B, heads, Q]. It accepts grouped heads."""
    return torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, is_causal=is_causal, attn_mask=mask, scale=scale
    )


def copy_module_tree(module: nn.Module) -> Any:
    """A `shallow_copy` of `module` and of all its descendants, without their instance `forward` methods."""
    clone = shallow_copy(module, copy_module_tree)
    vars(clone).pop("forward", None)
    return clone


class _WatchedParameters(dict[str, Any]):
    callback: Callable[[], None]

    def __getitem__(self, name: str) -> Any:
        self.callback()
        return super().__getitem__(name)


def watch_parameters(module: nn.Module, callback: Callable[[], None]) -> None:
    """Calls `callback` whenever one of the parameters of `module` is read as an attribute."""
    parameters = vars(module)["_parameters"] = _WatchedParameters(module._parameters)
    parameters.callback = callback
