"""Contrastive search at the price of greedy, and exact sampling without a sort."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdecode.cache.hidden_states import HiddenStats
    from fastdecode.dropin.decoder import Decoder
    from fastdecode.dropin.explain import explain
    from fastdecode.dropin.generate import generate
    from fastdecode.dropin.logits_processor import FilterLogitsProcessor
    from fastdecode.dropin.patch import patch, unpatch
    from fastdecode.engine.async_engine import AsyncEngine
    from fastdecode.engine.engine import Engine
    from fastdecode.engine.llm import LLM
    from fastdecode.engine.params import DecodingParams
    from fastdecode.engine.warm_drafts import warm_drafts
    from fastdecode.models.recurrent import Recurrent
    from fastdecode.sampling.calibrate import calibrate

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngine",
    "Decoder",
    "DecodingParams",
    "Engine",
    "FilterLogitsProcessor",
    "HiddenStats",
    "Recurrent",
    "calibrate",
    "explain",
    "generate",
    "patch",
    "unpatch",
    "warm_drafts",
]

# Imported on first use: torch takes seconds to load, and `fastdecode --help` doesn't need it.
_HOMES = {
    "AsyncEngine": "engine.async_engine",
    "Decoder": "dropin.decoder",
    "DecodingParams": "engine.params",
    "Engine": "engine.engine",
    "FilterLogitsProcessor": "dropin.logits_processor",
    "HiddenStats": "cache.hidden_states",
    "LLM": "engine.llm",
    "Recurrent": "models.recurrent",
    "calibrate": "sampling.calibrate",
    "explain": "dropin.explain",
    "generate": "dropin.generate",
    "patch": "dropin.patch",
    "unpatch": "dropin.patch",
    "warm_drafts": "engine.warm_drafts",
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "metrics"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
