"""Argument validation for the public functions. No check reads a tensor's values."""

from typing import Any

import torch
from torch import Tensor

from fastdecode.config import PARAMETER_RANGES, check_parameter

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGER_DTYPES = (torch.int64, torch.int32)


def check_tensor(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None, **sizes: int | None
) -> Tensor:
    """Returns `value` detached, with float64 converted to float32. `sizes` names its dimensions; None is any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}. Convert it with torch.as_tensor.")
    if value.dtype not in dtypes:
        allowed = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must be {allowed}, got {value.dtype}. Convert it with .to({dtypes[0]}).")
    if value.dim() != len(sizes) or any(
        size is not None and size != actual for size, actual in zip(sizes.values(), value.shape, strict=True)
    ):
        shape = ", ".join(label if size is None else f"{label}={size}" for label, size in sizes.items())
        raise ValueError(f"{name} must have shape [{shape}], got {list(value.shape)}.")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {value.device}. Move it with .to().")
    if value.requires_grad:
        value = value.detach()
    return value.float() if value.dtype == torch.float64 else value


def check_nonempty(name: str, value: Tensor, dim: int, element_name: str) -> None:
    if value.shape[dim] == 0:
        raise ValueError(f"{name} must have at least one {element_name}, got shape {list(value.shape)}.")


def check_row_parameter(name: str, value: Any, batch: Tensor) -> Any:
    """Returns a scalar in range, or a tensor with one value per row of `batch`. None becomes the neutral value."""
    bounds = PARAMETER_RANGES[name]
    is_integer = bounds.value_type is int
    if value is None or (type(value) is bounds.value_type and value == bounds.neutral_value):
        return bounds.neutral_value
    if isinstance(value, Tensor):
        dtypes = INTEGER_DTYPES if is_integer else FLOAT_DTYPES + INTEGER_DTYPES
        return check_tensor(name, value, dtypes, batch.device, B=batch.shape[0])
    scalar = check_parameter(name, value)
    return min(scalar, 2**31 - 1) if is_integer else scalar


def check_token_bitmask(token_bitmask: Any, logits: Tensor) -> Tensor | None:
    if token_bitmask is None:
        return None
    if isinstance(token_bitmask, Tensor) and token_bitmask.dtype != torch.int32:  # a cast would not pack it
        raise TypeError(
            f"token_bitmask must be torch.int32, got {token_bitmask.dtype}. "
            "Pack it so that bit t % 32 of word t // 32 is set if token t is allowed."
        )
    sizes = {"B": logits.shape[0], "ceil(V / 32)": (logits.shape[1] + 31) // 32}
    return check_tensor("token_bitmask", token_bitmask, (torch.int32,), logits.device, **sizes)


def check_generator(generator: Any, device: torch.device) -> None:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {generator!r}.")
    if generator.device.type != device.type:
        raise ValueError(
            f"generator must be on {device} like logits, got {generator.device}. Use torch.Generator('{device}')."
        )
