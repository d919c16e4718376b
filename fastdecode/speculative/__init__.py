"""Drafts of the next tokens, and the choice of how many of them a forward pass verifies."""
