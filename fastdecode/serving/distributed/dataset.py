"""Offline generation over a dataset, with Ray Data."""

import zlib
from collections.abc import Sequence
from typing import Any, cast

import pyarrow as pa
import ray.data

from fastdecode.config import check_integer
from fastdecode.engine.llm import LLM
from fastdecode.engine.params import DecodingParams
from fastdecode.engine.prompts import ChatOptions, PromptRequest
from fastdecode.serving.distributed.cluster import ModelLoader, load_in_worker, resolve_worker_resources
from fastdecode.serving.offline import build_record, has_output_list, offset_seed
from fastdecode.tokenization.conversation import build_conversation

_TEXT_FIELDS = {"text": pa.string(), "finish_reason": pa.string()}
_TOKEN_FIELDS = {"token_id": pa.int64(), "logprob": pa.float64()}
_LOGPROBS_TYPE = pa.list_(pa.struct(_TOKEN_FIELDS | {"top": pa.list_(pa.struct(_TOKEN_FIELDS))}))
_OUTPUTS_TYPE = pa.list_(pa.struct(_TEXT_FIELDS | {"token_ids": pa.list_(pa.int64()), "logprobs": _LOGPROBS_TYPE}))


def _build_record_type(params: DecodingParams) -> pa.DataType:
    """The type of `build_record`'s result. Inferred types would differ between batches, as for a column of None."""
    fields = _TEXT_FIELDS | {"prompt_tokens": pa.int64(), "new_tokens": pa.int64(), "error": pa.string()}
    if has_output_list(params):
        fields["outputs"] = _OUTPUTS_TYPE
    if params.prompt_logprobs is not None:
        fields["prompt_logprobs"] = _LOGPROBS_TYPE
    return pa.struct(fields)


def _build_request(prompt: Any, params: DecodingParams, chat: bool) -> PromptRequest:
    # A row has no stable index, so its seed offset is a hash of its prompt.
    params = offset_seed(params, zlib.crc32(str(prompt).encode()))
    if chat and prompt and isinstance(prompt, str):
        prompt = build_conversation(prompt)
    return PromptRequest(prompt, params, ChatOptions() if chat and isinstance(prompt, list) else None)


class GenerationWorker:
    def __init__(self, load: ModelLoader, engine_options: dict[str, Any]) -> None:
        self.llm = LLM(*load_in_worker(load), **engine_options)

    def __call__(self, rows: pa.Table, params: DecodingParams, column: str, output: str, chat: bool) -> pa.Table:
        if column not in rows.column_names:
            raise ValueError(f"column must be one of the dataset's columns {rows.column_names}, got {column!r}.")
        if output in rows.column_names:
            raise ValueError(f"output is {output!r}, but the dataset already has that column. Pass another name.")
        requests = (_build_request(prompt, params, chat) for prompt in rows[column].to_pylist())
        records = [build_record(result, params) for result in self.llm.iterate_results(requests)]
        return rows.append_column(output, pa.array(records, _build_record_type(params)))


def generate_dataset(
    dataset: ray.data.Dataset | Sequence[dict[str, Any]],
    load: ModelLoader,
    params: DecodingParams,
    *,
    workers: int = 1,
    column: str = "prompt",
    output: str = "generation",
    chat: bool = False,
    batch_size: int = 256,
    address: str | None = None,
    resources: dict[str, Any] | None = None,
    **options: Any,
) -> ray.data.Dataset:
    """Returns `dataset`, or a list of rows, with the column `output` added. Generation is lazy.

    Each of `workers` actors has an `LLM(model, **options)`, and takes at most `batch_size` rows at a time. With
    several workers, the first `workers * batch_size` rows are counted at once, so that a small dataset is split evenly.
    """
    check_integer("batch_size", batch_size, 1)
    worker_resources = resolve_worker_resources("workers", workers, address, resources)
    if resources is None and "num_cpus" in worker_resources:
        worker_resources["num_cpus"] -= 1  # read and write tasks starve without a free CPU
    if not isinstance(dataset, ray.data.Dataset):
        dataset = ray.data.from_items(list(dataset))
    if workers > 1:
        # Ray gives a worker whole blocks, and merges blocks until they fill a batch.
        batch_size = max(1, dataset.limit(workers * batch_size).count() // workers)
        dataset = dataset.repartition(target_num_rows_per_block=batch_size, strict=True)
    return dataset.map_batches(
        cast(Any, GenerationWorker),  # Ray's annotation omits fn_args
        batch_size=batch_size,
        batch_format="pyarrow",
        # By default, the first worker to load its model would prefetch the other workers' batches.
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
        fn_constructor_args=(load, options),
        fn_args=(params, column, output, chat),
        **worker_resources,
    )
