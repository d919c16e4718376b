"""`--standardize`, and the note that recommends it for an anisotropic model. Imports torch."""

from typing import Any

import fastdecode
from fastdecode.cli.terminal import print_diagnostic
from fastdecode.metrics import isotropy
from fastdecode.models.families import get_context_limit

# A fixed text, because the user's prompt may be too short to measure or too long to prefill twice.
_PROBE_TEXT = "The old bridge was closed on Monday, so my sister and I walked home along the river."
_MIN_ISOTROPY = 0.3


def resolve_hidden_stats(model: Any, tokenizer: Any, standardize: bool) -> fastdecode.HiddenStats | None:
    """The `hidden_stats` for contrastive search. Without `standardize`, print a note if the model needs them."""
    if standardize:
        return fastdecode.calibrate(model)
    token_ids = tokenizer(_PROBE_TEXT)["input_ids"][: get_context_limit(model.config)]
    if len(token_ids) > 1 and (measured := isotropy(model, [token_ids])) < _MIN_ISOTROPY:
        print_diagnostic(
            f"note: this model's hidden states are anisotropic (isotropy {measured:.2f}), so contrastive search may "
            "repeat itself. Add --standardize."
        )
    return None
