"""The rows that `--input` and Ray Data give to `LLM`, and the records that they write for its results."""

import math
from typing import Any

from fastdecode.engine.params import DecodingParams, Logprob
from fastdecode.engine.results import CompletionOutput, RequestOutput

Record = dict[str, Any]


def offset_seed(params: DecodingParams, offset: int) -> DecodingParams:
    return params if params.seed is None else params.replace_unchecked(seed=params.seed + offset)


def has_output_list(params: DecodingParams) -> bool:
    """Whether a record has the field `outputs`."""
    return params.n > 1 or params.logprobs is not None


def build_record(result: RequestOutput, params: DecodingParams) -> Record:
    """`text` and `finish_reason` are those of the first output, and `new_tokens` counts all outputs."""
    record: Record = {
        "text": result.outputs[0].text,
        "finish_reason": result.outputs[0].finish_reason if result.error is None else "error",
        "prompt_tokens": len(result.prompt_token_ids),
        "new_tokens": sum(len(output.token_ids) for output in result.outputs),
        "error": result.error,
    }
    if has_output_list(params):
        record["outputs"] = [*map(_format_output, result.outputs)]
    if params.prompt_logprobs is not None:
        record["prompt_logprobs"] = _format_logprobs(result.prompt_token_ids[1:], result.prompt_logprobs)
    return record


def _format_output(output: CompletionOutput) -> Record:
    return {
        "text": output.text,
        "finish_reason": output.finish_reason,
        "token_ids": output.token_ids,
        "logprobs": _format_logprobs(output.token_ids, output.logprobs),
    }


def _format_logprobs(token_ids: list[int], logprobs: list[Logprob] | None) -> list[Record] | None:
    """`top` omits the tokens of probability 0, since JSON has no -inf."""
    if logprobs is None:
        return None
    return [
        {
            "token_id": token_id,
            "logprob": logprob,
            "top": [{"token_id": top_id, "logprob": value} for top_id, value in top.items() if value > -math.inf],
        }
        for token_id, (logprob, top) in zip(token_ids, logprobs, strict=True)
    ]
