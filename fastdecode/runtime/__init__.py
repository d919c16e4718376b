"""The only prefill, decode step and graph capture: `ModelRunner` runs a `ForwardBatch` over the paged KV cache."""
