"""Beam search: transformers scores and selects the beams, and a session runs the model."""

from typing import Any

from torch import Tensor

from fastdecode.dropin.session import Session
from fastdecode.models.compat.transformers_internals import BeamSearchAdapter


class SessionBeamSearch(BeamSearchAdapter):
    """`context_error` is raised if the search continues after `max_output_length` tokens."""

    def __init__(self, model: Any, session: Session, max_output_length: int, context_error: Exception | None) -> None:
        super().__init__(model)
        self._session, self._max_output_length, self._context_error = session, max_output_length, context_error

    def compute_prefill_logits(self) -> Tensor:
        with self._session.get_autograd_mode():
            return self._session.run_prefill()

    def compute_decode_logits(self, tokens: Tensor) -> Tensor:
        session = self._session
        if self._context_error is not None and session.accepted_count + 1 >= self._max_output_length:
            raise self._context_error
        with session.get_autograd_mode():
            session.get_pending_tokens().copy_(tokens[:, None])
            return session.forward()[0]

    def reorder_rows(self, rows: Tensor) -> None:
        with self._session.get_autograd_mode():
            self._session.reorder_rows(rows)
