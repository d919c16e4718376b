"""The logits of a bfloat16 generation against float32, beside those of transformers in bfloat16."""

import functools

import torch
from torch import Tensor

import fastdecode
from benchmarks.gpu.context import JobContext


@torch.no_grad()
def measure_accuracy(context: JobContext, model_name: str) -> None:
    """Every implementation is forced along one random sequence, so a differing token does not affect later steps."""
    context.wait_for_gpu()
    model = context.get_model_source(model_name).load_model()
    prompt_length, output_length = 32, 8 if context.is_toy else 128
    shape, generator = (1, prompt_length + output_length), torch.Generator().manual_seed(0)
    token_ids = torch.randint(model.config.vocab_size, shape, generator=generator).to(context.device)

    def force_token(input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).index_fill_(1, token_ids[:, input_ids.shape[1]], 0)

    arguments = {"max_new_tokens": output_length, "logits_processor": [force_token], "pad_token_id": 0}
    arguments |= {"attention_mask": torch.ones_like(token_ids[:, :prompt_length])}
    implementations = {
        "generate": functools.partial(fastdecode.generate, model),
        "Decoder": fastdecode.Decoder(model).generate,
        "transformers": model.generate,
    }
    outputs = {
        name: generate(token_ids[:, :prompt_length], **arguments, output_logits=True, return_dict_in_generate=True)
        for name, generate in implementations.items()
    }
    expected = model.float()(token_ids).logits[0, prompt_length - 1 : -1]
    for name, output in outputs.items():
        logits = torch.cat(output.logits)
        rms_error = (logits - expected).square().mean().sqrt().item()
        match_percent = 100 * (logits.argmax(1) == expected.argmax(1)).float().mean().item()
        values = {"rms_error": round(rms_error, 5), "argmax_match_percent": round(match_percent, 1)}
        context.write_row({"model": model_name, "implementation": name} | values)
