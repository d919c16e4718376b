"""`patch` and `unpatch`, which replace and restore a model's `generate` method."""

import functools
from typing import Any

from fastdecode.dropin.arguments import unwrap_generative_model
from fastdecode.dropin.generate import generate


def _is_patched_method(method: Any) -> bool:
    return isinstance(method, functools.partial) and method.func is generate


def patch[Model](model: Model) -> Model:
    """Makes `model.generate`, and therefore pipelines and PEFT wrappers, run on fastdecode. Returns `model`."""
    base_model = unwrap_generative_model(model)
    if "generate" in vars(base_model) and not _is_patched_method(base_model.generate):
        raise ValueError(
            f"This {type(base_model).__name__}'s generate is already replaced, by {base_model.generate!r}, and "
            "patching would discard that function. Remove it first with `del model.generate`."
        )
    # A partial of a module-level function is rebound to the copy by deepcopy and pickle.
    base_model.generate = functools.partial(generate, base_model)
    return model


def unpatch[Model](model: Model) -> Model:
    """Reverts `patch`. Returns `model`."""
    base_model = unwrap_generative_model(model)
    if _is_patched_method(vars(base_model).get("generate")):
        del base_model.generate
    return model
