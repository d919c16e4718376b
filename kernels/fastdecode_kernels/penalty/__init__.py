"""The degeneration penalty of contrastive search, and the penalties on token counts."""
