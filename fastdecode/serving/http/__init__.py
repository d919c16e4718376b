"""The OpenAI-compatible server. It needs the `serve` extra."""
