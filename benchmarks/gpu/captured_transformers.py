"""The baseline without Python overhead: transformers' forward pass and sampler, captured as one CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import StaticCache

from fastdecode.bench.sampler import build_transformers_sampler
from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD

# torch's default order on Hopper. The static cache has one shape, so cuDNN plans it once.
_SDPA_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_CHECKED_STEP_COUNT = 8


class CapturedTransformers:
    """Greedy search or top-p sampling of one sequence of `max_length` tokens. On a CPU the step runs eagerly."""

    def __init__(self, model: Any, max_length: int, top_p: float | None) -> None:
        self._model, self._cache = model, StaticCache(config=model.config, max_cache_len=max_length)
        self._is_greedy = top_p is None
        self._sample = (lambda logits: logits.argmax(1)) if top_p is None else build_transformers_sampler(top_p=top_p)
        self._indices = torch.arange(max_length, device=model.device)
        self._token_ids = torch.zeros_like(self._indices)
        self._position = self._indices.new_zeros(1)  # of the last token
        self._replay: Callable[[], None] | None = None

    @torch.inference_mode()
    def generate(self, input_ids: Tensor, streamer: Any = None, **_: Any) -> Tensor:
        """`streamer` receives only the prompt and the first new token: later steps do not wait for the host."""
        self._replay = self._replay or self._capture_step(input_ids)
        self._run_prefill(input_ids)
        if streamer is not None:
            streamer.put(input_ids)
            streamer.put(self._token_ids[self._position].cpu())
        for _index in range(input_ids.shape[1] + 1, len(self._indices)):
            self._replay()
        return self._token_ids[None].clone()

    def _run_forward(self, positions: Tensor) -> None:
        mask = self._indices <= positions[:, None]
        inputs = {"position_ids": positions[None], "attention_mask": mask[None, None], CACHE_KEYWORD: self._cache}
        with sdpa_kernel(_SDPA_BACKENDS, set_priority=True):
            logits = self._model(self._token_ids[positions][None], **inputs, logits_to_keep=1).logits[:, -1]
        self._position.copy_(positions[-1:] + 1)
        self._token_ids.index_copy_(0, self._position, self._sample(logits))

    def _run_prefill(self, input_ids: Tensor) -> None:
        self._cache.reset()
        self._token_ids.zero_()[: input_ids.shape[1]] = input_ids[0]
        self._run_forward(self._indices[: input_ids.shape[1]])

    def _run_step(self) -> None:
        self._run_forward(self._position)

    def _generate_prefix(self, input_ids: Tensor, step: Callable[[], None]) -> list[int]:
        self._run_prefill(input_ids)
        for _ in range(min(_CHECKED_STEP_COUNT, len(self._indices) - input_ids.shape[1] - 1)):
            step()
        return self._token_ids.tolist()

    def _capture_step(self, input_ids: Tensor) -> Callable[[], None]:
        expected = self._generate_prefix(input_ids, self._run_step)
        replay = self._run_step
        if input_ids.is_cuda:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._run_step()
            replay = graph.replay
        if self._is_greedy and (actual := self._generate_prefix(input_ids, replay)) != expected:
            raise RuntimeError(f"The graph generated {actual}, and the eager step {expected}.")
        return replay
