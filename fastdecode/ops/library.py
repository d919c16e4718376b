"""Registration of operators in the `fastdecode` namespace of `torch.ops`."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("fastdecode", "FRAGMENT")


def register_operator(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Defines and returns an operator that tracers record as one opaque node.

    `schema` is as for `torch.library.define`, with the name: `"scale(Tensor(a!) x, float factor) -> ()"`.
    `implementation` serves every real device; `fake` gives the shapes, strides and dtypes of its results.
    The operator has no gradient. Unlike `torch.library.custom_op`, this does not import dynamo.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdecode::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fastdecode, name).default
