"""`fastdecode generate`: its options, and the decoding method that they select."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fastdecode.cli import batch, methods, options
from fastdecode.cli.prompt_file import resolve_prompt
from fastdecode.cli.speculation import SpeculationFlags
from fastdecode.config import MAX_LOGPROBS


def _read_grammar_flags(schema_path: Path | None, regex: str | None) -> dict[str, Any]:
    if schema_path is None:
        return methods.omit_unset(regex=regex)
    if regex is not None:
        raise ValueError("--json-schema and --regex each constrain the output. Pass only one.")
    try:
        schema = json.loads(schema_path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"Cannot read the --json-schema file {schema_path!s:.200}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The --json-schema file {schema_path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise ValueError(f"The --json-schema file {schema_path} must contain a JSON object, got {schema!r:.60}.")
    return {"json_schema": schema}


def run_command(
    prompt: options.Prompt = None,
    model: options.Model = options.DEFAULT_MODEL,
    input_path: Annotated[
        Path | None, Option("--input", help="A file of prompts: .jsonl, .json, or one prompt per line. - is stdin.")
    ] = None,
    output_path: Annotated[
        Path | None, Option("--output", help="The .jsonl results of --input, which a rerun resumes. [default: stdout]")
    ] = None,
    chat: options.Chat = False,
    system: Annotated[str | None, Option(help="The system message. It implies --chat.")] = None,
    max_new_tokens: options.MaxNewTokens = 128,
    stop: options.Stop = None,
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Constrain each output to the JSON Schema in this file.")
    ] = None,
    regex: Annotated[str | None, Option(help="Constrain each output to match this regular expression.")] = None,
    n: Annotated[int, Option("--n", min=1, help="Sample this many outputs per prompt. Above 1, prints JSON.")] = 1,
    logprobs: Annotated[
        int | None,
        Option(min=0, max=MAX_LOGPROBS, help="Print JSON with each token's logprob, and this many of the highest."),
    ] = None,
    penalty_alpha: options.PenaltyAlpha = None,
    top_k: options.TopK = None,
    standardize: options.Standardize = False,
    sample_steps: Annotated[
        int, Option(min=0, help="Sample this many tokens, with the filters below, before contrastive search starts.")
    ] = 0,
    do_sample: options.DoSample = False,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    typical_p: Annotated[float | None, Option(help="Keep the most typical tokens, up to this probability.")] = None,
    epsilon_cutoff: Annotated[float | None, Option(help="Drop tokens below this probability.")] = None,
    eta_cutoff: Annotated[float | None, Option(help="As --epsilon-cutoff, but lower at a high entropy.")] = None,
    top_n_sigma: Annotated[
        float | None, Option(help="Keep logits within this many standard deviations of the highest. Prints JSON.")
    ] = None,
    repetition_penalty: options.RepetitionPenalty = None,
    no_repeat_ngram_size: Annotated[int | None, Option(min=0, help="Ban repeats of this many tokens.")] = None,
    dry_multiplier: Annotated[
        float | None, Option(help="Penalize tokens that extend a repeat (DRY); 0.8 is usual. Prints JSON.")
    ] = None,
    seed: options.Seed = None,
    stream: Annotated[bool, Option(help="Print the text as it is generated.")] = True,
    speculate: options.Speculate = True,
    assistant_model: options.AssistantModel = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Continue a prompt, by contrastive search unless a flag selects sampling."""
    output_count = n if n > 1 else None
    engine_flags = methods.omit_unset(
        input=input_path, n=output_count, logprobs=logprobs, top_n_sigma=top_n_sigma, dry_multiplier=dry_multiplier
    )
    truncation_flags = methods.omit_unset(
        typical_p=typical_p, epsilon_cutoff=epsilon_cutoff, eta_cutoff=eta_cutoff, top_n_sigma=top_n_sigma
    )
    if sample_steps and (conflict := next(iter(engine_flags | truncation_flags), None)):
        raise ValueError(f"--sample-steps is not supported with --{conflict.replace('_', '-')}. Remove one of them.")
    sampling_flags = methods.omit_unset(temperature=temperature, top_p=top_p, min_p=min_p, n=output_count)
    sampling_flags |= truncation_flags
    settings = methods.select_method(penalty_alpha, top_k, do_sample, {} if sample_steps else sampling_flags)
    methods.check_contrastive_flag("--standardize", standardize, settings)
    methods.check_contrastive_flag("--sample-steps", bool(sample_steps), settings)
    if sample_steps:
        settings |= sampling_flags | {"sample_steps": sample_steps}
    settings |= methods.omit_unset(
        max_new_tokens=max_new_tokens, repetition_penalty=repetition_penalty, stop=stop, logprobs=logprobs
    )
    settings |= methods.omit_unset(no_repeat_ngram_size=no_repeat_ngram_size, dry_multiplier=dry_multiplier)
    settings |= _read_grammar_flags(json_schema, regex)
    (speculation := SpeculationFlags(speculate, assistant_model)).check_flags(settings)
    chat = chat or system is not None
    config = batch.BatchConfig(model, dtype, chat, system, standardize, seed, settings)

    if (prompt is None) == (input_path is None):
        raise ValueError("Pass either a PROMPT or --input FILE.")
    if prompt is None:
        assert input_path is not None
        batch.run_batch(input_path, output_path, config, device, speculation)
        return
    if output_path is not None:
        raise ValueError(f"--output {output_path} requires --input. For one prompt, redirect stdout.")
    prompt = resolve_prompt(prompt)
    if engine_flags:
        batch.run_single_prompt(prompt, config, device, speculation)
        return

    from fastdecode.cli import anisotropy, loading, streaming
    from fastdecode.engine.params import check_stop_strings
    from fastdecode.tokenization.conversation import build_conversation

    stop_strings = check_stop_strings(settings.pop("stop", None))
    loaded_model, tokenizer = loading.load_model(model, device, dtype)
    if methods.is_contrastive(settings):
        settings["hidden_stats"] = anisotropy.resolve_hidden_stats(loaded_model, tokenizer, standardize)
    settings |= speculation.load_options(device, dtype)
    model_prompt = build_conversation(prompt, system) if chat else prompt
    streaming.stream_completion(loaded_model, tokenizer, model_prompt, stop_strings, stream, seed, settings)
