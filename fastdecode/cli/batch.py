"""`fastdecode generate --input`: runs a file of prompts through the engine."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

from fastdecode.cli import methods
from fastdecode.cli.json_text import DECODER
from fastdecode.cli.prompt_file import PromptRecord, list_prompt_fields, read_prompts
from fastdecode.cli.results_file import Generation, ResultsFile, format_result, lock_output
from fastdecode.cli.speculation import SpeculationFlags
from fastdecode.cli.terminal import print_diagnostic, print_json_line
from fastdecode.tokenization.conversation import build_conversation, is_conversation

_DECODING_FIELDS = set(
    "max_new_tokens max_tokens temperature top_k top_p min_p penalty_alpha seed stop json_schema regex typical_p "
    "epsilon_cutoff eta_cutoff top_n_sigma no_repeat_ngram_size dry_multiplier".split()
)


class BatchConfig(NamedTuple):
    """The options that determine the results. A resumed run must have the same ones."""

    model: str
    dtype: str
    chat: bool
    system: str | None
    standardize: bool
    seed: int | None
    decoding: methods.Settings

    def build_settings(self) -> dict[str, Any]:
        """The `settings` of each result. Resuming compares them, so their format must not change."""
        settings = {name: value for name, value in self._asdict().items() if value is not None and value is not False}
        settings |= settings.pop("decoding")
        if settings.get("do_sample"):
            settings.setdefault("top_k", 0)
        if "json_schema" in settings:  # a checksum, since every result repeats it
            settings["json_schema"] = hashlib.sha256(json.dumps(settings["json_schema"]).encode()).hexdigest()[:16]
        return settings


def run_batch(
    input_path: Path, output_path: Path | None, config: BatchConfig, device: str, speculation: SpeculationFlags
) -> None:
    """Exits with status 1 if any record failed."""
    records = [_apply_chat_flags(record, config) for record in read_prompts(input_path)]
    if not records:
        raise ValueError(f"--input {input_path} has no prompts. Write one per line.")
    if ignored := sorted(_DECODING_FIELDS & {name for record in records for name in record.fields}):
        print_diagnostic(f"note: the fields {', '.join(ignored)} are copied, not applied. Flags set the decoding.")
    for names in sorted({tuple(list_prompt_fields(record.fields)[:2]) for record in records}):
        if len(names) > 1:
            print_diagnostic(
                f'note: where a line has both, "{names[0]}" is the prompt and "{names[1]}" is only copied.'
            )
    failure_count = 0
    with contextlib.ExitStack() as stack:
        results_file, stream = None, sys.stdout
        if output_path is not None and output_path.exists() and not output_path.is_file():
            stream = stack.enter_context(output_path.open("a", encoding="utf-8"))  # a pipe or a device
        elif output_path is not None:
            stack.enter_context(lock_output(output_path))
            results_file = ResultsFile(output_path, records, config.build_settings())
        generations = _generate_pending(records, results_file, config, device, speculation, shows_progress=True)
        for index, generation in stack.enter_context(contextlib.closing(generations)):
            if generation["error"] is not None:
                print_diagnostic(f"line {records[index].line_number}: {generation['error']}")
                failure_count += 1
            if results_file is None:
                print_json_line(format_result(records[index], generation), stream)
            else:
                results_file.append_result(index, generation)
    if failure_count:
        print_diagnostic(f"{failure_count} of {len(records)} lines failed. Fix or delete them, and run this again.")
        sys.exit(1)


def run_single_prompt(prompt: str, config: BatchConfig, device: str, speculation: SpeculationFlags) -> None:
    """Prints the JSON line that `run_batch` would."""
    record = _apply_chat_flags(PromptRecord(1, prompt, {"prompt": prompt}), config)
    [(_, generation)] = _generate_pending([record], None, config, device, speculation, shows_progress=False)
    if generation["error"] is not None:
        raise ValueError(generation["error"])
    print_json_line(format_result(record, generation), sys.stdout)


def _apply_chat_flags(record: PromptRecord, config: BatchConfig) -> PromptRecord:
    if record.error is not None or not config.chat:
        return record
    try:
        return record._replace(prompt=build_conversation(record.prompt, config.system))
    except (TypeError, ValueError) as error:
        return record._replace(prompt="", error=str(error))


def _generate_pending(
    records: list[PromptRecord],
    results_file: ResultsFile | None,
    config: BatchConfig,
    device: str,
    speculation: SpeculationFlags,
    shows_progress: bool,
) -> Generator[tuple[int, Generation], None, None]:
    """Yields the index and the result of each record that `results_file` has no result for, in input order."""
    from fastdecode import DecodingParams
    from fastdecode.cli import anisotropy, loading
    from fastdecode.engine.defaults import get_sampling_defaults
    from fastdecode.engine.llm import LLM
    from fastdecode.engine.progress import create_progress_bar
    from fastdecode.engine.prompts import PromptRequest
    from fastdecode.engine.results import create_result
    from fastdecode.serving.offline import build_record, offset_seed
    from fastdecode.tokenization.prompt_encoder import PromptEncoder

    DecodingParams(seed=config.seed, **config.decoding)  # validates the flags before the model is loaded
    model, tokenizer = loading.load_model(config.model, device, config.dtype)
    if config.chat:
        PromptEncoder(tokenizer).check_chat_template()
    finished = {} if results_file is None else dict(results_file.generations)
    defaults = get_sampling_defaults(model.generation_config, config.decoding.get("do_sample", False))
    defaults = {name: value for name, value in defaults.items() if name not in config.decoding}
    if any("fingerprint" not in generation for generation in finished.values()):
        defaults = {}  # version 0.1.0 applied none, and all results in a file must be decoded alike
    params = DecodingParams(seed=config.seed, **config.decoding, **defaults)
    fingerprint = _compute_fingerprint(model, defaults)
    metadata = {"settings": config.build_settings(), "fingerprint": fingerprint}
    if results_file is not None:
        results_file.check_fingerprint(fingerprint)
    pending = [index for index in range(len(records)) if index not in finished]
    if pending:
        is_contrastive = methods.is_contrastive(config.decoding)
        stats = anisotropy.resolve_hidden_stats(model, tokenizer, config.standardize) if is_contrastive else None
        llm = LLM(model, tokenizer, hidden_stats=stats, **speculation.load_options(device, config.dtype))
        del model  # the engine has its own copy
        # Rejects parameters that would fail for every record, such as a schema that does not compile.
        llm.engine.create_request([0], params.replace_unchecked(n=1, stop=(), max_new_tokens=0))
    if results_file is not None:
        results_file.start_writing()
        if finished:
            print_diagnostic(f"{results_file.path} has {len(finished)} of {len(records)} results. They are kept.")
    if not pending:
        return

    offsets = _assign_seed_offsets(records, finished, config.seed, params.n)
    results = llm.iterate_results(
        PromptRequest(records[index].prompt, offset_seed(params, offsets[index]), _get_chat_options(records[index]))
        for index in pending
        if records[index].error is None
    )
    with create_progress_bar(shows_progress) as progress:
        task = progress.add_task("Generating", total=len(records), completed=len(finished))
        for index in pending:
            record = records[index]
            result = next(results) if record.error is None else create_result(record.prompt, params, record.error)
            progress.advance(task)
            seed = {} if config.seed is None else {"seed": config.seed + offsets[index]}
            generation = _add_messages(build_record(result, params), [output.message for output in result.outputs])
            yield index, generation | {"line": record.line_number} | metadata | seed


def _add_messages(generation: Generation, messages: list[Any]) -> Generation:
    """Adds the parsed form of each reply that has reasoning or tool calls."""
    for fields, message in [(generation, messages[0]), *zip(generation.get("outputs", ()), messages, strict=False)]:
        if message is not None and message.keys() > {"role", "content"}:
            fields["message"] = DECODER.decode(json.dumps(message))  # the arguments of a call may contain NaN
    return generation


def _get_chat_options(record: PromptRecord) -> Any:
    """Beside a plain prompt, a field "tools" is only data."""
    from fastdecode.engine.prompts import ChatOptions

    has_messages = is_conversation(record.fields[list_prompt_fields(record.fields)[0]])
    return ChatOptions(record.fields.get("tools")) if has_messages else None


def _assign_seed_offsets(
    records: list[PromptRecord], finished: dict[int, Generation], seed: int | None, n: int
) -> list[int]:
    """`n` times each record's index, unless a deleted line has moved it onto the seed of an equal prompt's result."""
    offsets = list(range(0, n * len(records), n))
    if seed is not None:
        used = {(repr(records[index].prompt), generation["seed"] - seed) for index, generation in finished.items()}
        for index, record in enumerate(records):
            while (repr(record.prompt), offsets[index]) in used:
                offsets[index] += n * len(records)
    return offsets


def _compute_fingerprint(model: Any, defaults: dict[str, Any]) -> str:
    """A checksum of the weights and of `defaults`. It does not depend on the device, or on a lossless upcast."""
    import torch

    digest = hashlib.sha256(repr(sorted(defaults.items())).encode())
    for _, parameter in sorted(model.named_parameters()):
        # Integer sums are exact in any order, and leave only one value per row to copy to the host.
        bits = parameter.detach().float().view(torch.int32)
        digest.update(bits.sum(-1, dtype=torch.int64).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
