"""Contrastive search as the paper defines it: one row at a time, with no cache and no padding, in float64."""

import torch
import torch.nn.functional as F


@torch.no_grad()
def run_search(forward, sequence, steps, k=4, alpha=0.6, process=None):
    """`forward(ids [N, T])` gives logits [N, T, V] and last hidden states. Returns the new tokens and their logits."""
    prompt_length, all_logits = len(sequence), []
    for _ in range(steps):
        logits, hidden = forward(sequence[None])
        all_logits.append(logits[0, -1])
        scores = logits[:, -1] if process is None else process(sequence[None], logits[:, -1].float())
        probs, order = scores[0].double().softmax(0).sort(descending=True, stable=True)
        tokens = order[:k][scores[0, order[:k]].isfinite()]
        sequences = torch.cat([sequence.expand(len(tokens), -1), tokens[:, None]], 1)
        states = forward(sequences)[1][:, -1].double()
        penalty = F.cosine_similarity(states[:, None], hidden[:, -len(sequence) :].double(), dim=2).amax(1)
        sequence = sequences[((1 - alpha) * probs[: len(tokens)] - alpha * penalty).argmax()]
    return sequence[prompt_length:], torch.stack(all_logits)


def run_batch_search(model, batch, steps, **settings):
    """New tokens [B, steps] and their logits [B, steps, V] for a transformers model."""
    rows = []
    for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
        prompt = ids[mask.bool()]

        def forward(sequences, prompt=prompt):
            if not model.config.is_encoder_decoder:
                inputs = {"attention_mask": torch.ones_like(sequences)}
                if "roberta" in model.base_model_prefix or "data2vec" in model.base_model_prefix:
                    inputs["position_ids"] = (
                        inputs["attention_mask"].cumsum(1) - 1
                    )  # from 0, as `generate` numbers them
                out = model(sequences, **inputs, output_hidden_states=True, use_cache=False)
                return out.logits, out.hidden_states[-1]
            source = prompt.expand(len(sequences), -1)
            out = model(
                source, torch.ones_like(source), decoder_input_ids=sequences, output_hidden_states=True, use_cache=False
            )
            return out.logits, out.decoder_hidden_states[-1]

        start = model.generation_config.decoder_start_token_id
        rows.append(
            run_search(
                forward, ids.new_tensor([start]) if model.config.is_encoder_decoder else prompt, steps, **settings
            )
        )
    return tuple(torch.stack(column) for column in zip(*rows, strict=True))
