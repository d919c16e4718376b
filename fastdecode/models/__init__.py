"""Adapts transformers models to the runtime, and determines which decoding paths each supports."""
