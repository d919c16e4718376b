"""Token selection: the sampler, penalties and contrastive selection."""
