"""transformers' `generate` contract: `generate`, `patch`, `Decoder` and `explain`."""
