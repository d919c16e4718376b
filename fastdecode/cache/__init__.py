"""The paged KV cache: block allocation, prefix caching, and the tensors that hold keys, values and hidden states."""
