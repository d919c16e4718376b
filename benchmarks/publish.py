"""Generates the tables in README.md and docs/, and the README's chart, from the data in results/."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"
REFERENCE = "transformers 4.55.4"

Row = dict[str, Any]
CaseKey = tuple[str, str, str, int, int, int]  # model, dtype, method, batch size, prompt length, output length
Cases = dict[CaseKey, dict[str, Row]]  # each case's rows by implementation, the baseline first

# The cases of cpu.json that docs/speed.md shows.
SELECTED_CASES: list[CaseKey] = [
    ("SmolLM2-135M", "float32", "contrastive-8", 1, 512, 64),
    ("SmolLM2-135M", "float32", "contrastive-4", 1, 4096, 16),
    ("SmolLM2-135M", "float32", "contrastive-4", 32, 8, 16),
    ("SmolLM2-135M", "float32", "beam", 1, 512, 32),
    ("SmolLM2-135M", "bfloat16", "greedy", 1, 32, 16),
    ("flan-t5-small", "float32", "contrastive-4", 1, 128, 64),
    ("gpt2-large", "float32", "contrastive-4", 1, 32, 16),
    ("gpt2-large", "float32", "greedy", 1, 32, 16),
]
# The label of each figure of paged_cache.json, by part and key.
PAGED_CACHE_LABELS = {
    ("mix", "tokens_per_s"): "32 prompts of 20 to 4,000 tokens: output tokens/s",
    ("mix", "cache_ratio"): "cache bytes in use / KV bytes of the tokens held",
    ("prefix", "cold_ms"): "first token after a 1,500-token prefix, cold: ms",
    ("prefix", "warm_ms"): "the same, with the prefix seen before: ms",
    ("fork", "n8_over_n1"): "time of `n=8` / time of `n=1`, 500 + 32 tokens, over HTTP",
}
SPECULATION_LABELS = {"empty": "cold, emptied for each prompt", "cold": "cold, kept between prompts", "warm": "warm"}
GPU_METHOD_LABELS = {
    "contrastive-4": "contrastive search, k 4",
    "greedy": "greedy",
    "top-p": "top-p 0.95",
    "beam": "4 beams",
}
GPU_BASELINES = (REFERENCE, "transformers", "transformers, CUDA graph", "transformers, compiled")


def shorten_model_name(model: str) -> str:
    return model.split("/")[-1].removesuffix("-Instruct")


def group_by_case(rows: list[Row]) -> Cases:
    cases: Cases = defaultdict(dict)
    for row in rows:
        key = shorten_model_name(row["model"]), row["dtype"], row["method"], row["batch"], row["prompt"], row["new"]
        cases[key][row["contender"]] = row
    return dict(cases)


def format_table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join("" if cell is None else str(cell) for cell in line) + " |" for line in lines)


def format_versions(results: Row) -> str:
    return ", ".join(f"{name} {version}" for name, version in results["machine"]["versions"].items() if version)


def format_machine(results: Row) -> str:
    machine = results["machine"]
    return f"{machine['device']}, {machine['cores']} cores with {machine['instructions']}; {format_versions(results)}."


def get_latencies(results: Row, method: str, implementation: str) -> list[float]:
    """Milliseconds per token in each case of `method`. Empty if `implementation` was not measured."""
    rows = (row for row in results["rows"] if (row["method"], row["contender"]) == (method, implementation))
    return [row["ms_per_token"] for row in rows]


def format_speedup(baseline_latencies: list[float], latencies: list[float]) -> str:
    ratios = [baseline / latency for baseline, latency in zip(baseline_latencies, latencies, strict=True)]
    return f"**{geometric_mean(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"


def build_headline_tables(results: Row) -> dict[str, str]:
    installed = f"transformers {results['machine']['versions']['transformers']}"
    comparisons = [
        ("contrastive search, k 4", "contrastive-4", REFERENCE, "contrastive-4", REFERENCE),
        ("contrastive search, k 4", "contrastive-4", f"greedy on {installed}", "greedy", "transformers"),
        ("contrastive search, k 4", "contrastive-4", "greedy on CTranslate2", "greedy", "ctranslate2"),
        ("greedy", "greedy", installed, "greedy", "transformers"),
        ("greedy", "greedy", "CTranslate2", "greedy", "ctranslate2"),
        ("top-p 0.95", "top-p", installed, "top-p", "transformers"),
        ("top-p 0.95", "top-p", "CTranslate2", "top-p", "ctranslate2"),
    ]
    headline_rows = []
    for label, method, baseline_label, *baseline in comparisons:
        if baseline_latencies := get_latencies(results, *baseline):
            latencies = (get_latencies(results, method, name) for name in ("generate", "Decoder"))
            headline_rows.append([label, baseline_label, *(format_speedup(baseline_latencies, ms) for ms in latencies)])
    sampling_rows = [
        [row["filters"], row["rows"], f"{row['transformers_ms']:.1f}", f"{row['ops_ms']:.1f}"]
        for row in results["sampling"]
    ]
    sampling_table = format_table(["filters", "rows", "transformers", "`ops.sample`"], sampling_rows)
    return {
        "headline": format_table(["our method", "against", "`generate`", "`Decoder`"], headline_rows),
        "machine": format_machine(results),
        "sampling": f"{sampling_table}\n\n{format_machine(results)}",
    }


def build_case_tables(results: Row) -> dict[str, str]:
    cases = group_by_case(results["rows"])
    rows = [
        [*format_case(key), *(f"{row['ms_per_token']:.0f}" for row in cases[key].values())] for key in SELECTED_CASES
    ]
    header = ["model", "method", "batch x prompt + new", "transformers", "`generate`", "`Decoder`"]
    return {"cases": f"{format_table(header, rows)}\n\n{format_machine(results)}"}


def format_case(key: CaseKey) -> list[str]:
    model, dtype, method, batch_size, prompt_length, output_length = key
    return [f"{model}, {dtype}", method, f"{batch_size} x {prompt_length} + {output_length}"]


def build_cost_tables(results: Row) -> dict[str, str]:
    columns = {
        "make_seconds": "seconds to build",
        "make_mb": "peak MB",
        "compile_seconds": "seconds to compile",
        "generate": "`generate`, ms/token",
        "Decoder": "`Decoder`",
        "Decoder, compiled": "compiled",
    }
    rows = [[shorten_model_name(row["model"]), *(row[key] for key in columns)] for row in results["decoder"]]
    return {"costs": f"{format_table(['model', *columns.values()], rows)}\n\n{format_machine(results)}"}


def build_paged_cache_tables(results: Row) -> dict[str, str]:
    versions = sorted({row["version"] for part, _ in PAGED_CACHE_LABELS for row in results.get(part, [])})
    rows = [
        [label, *(next((row[key] for row in results[part] if row["version"] == name), None) for name in versions)]
        for (part, key), label in PAGED_CACHE_LABELS.items()
        if part in results
    ]
    return {"paged_cache": f"{format_table(['', *versions], rows)}\n\n{format_machine(results)}"}


def build_sweep_tables(results: Row) -> dict[str, str]:
    paths = ["shared cache", "copied cache, one cross-attention cache", "copied cache", "recomputed", "refused"]
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in results["rows"]:
        groups[row["path"], "" if row["path"] == "not built" else row["detail"]].append(f"`{row['model_type']}`")
    untested = ", ".join(groups.pop(("not built", ""), []))
    keys = sorted(groups, key=lambda key: (paths.index(key[0]), -len(groups[key])))
    rows = [[*key, ", ".join(sorted(set(groups[key])))] for key in keys]
    table = format_table(["path", "layers, or reason", "model types"], rows)
    built = [row["path"] for row in results["rows"] if row["is_decoder_only"] and row["path"] != "not built"]
    shared_count, version = built.count("shared cache"), results["machine"]["versions"]["transformers"]
    summary = (
        f"In transformers {version}, {shared_count} of the {len(built)} decoder-only architectures that can be built "
        f"tiny ({shared_count / len(built):.0%}) take the shared cache."
    )
    return {"model_sweep": f"{summary}\n\n{table}\n\nNo tiny text model could be built of: {untested}."}


def build_family_tables(results: Row) -> dict[str, str]:
    baselines = {"greedy": "greedy, against transformers", "contrastive": "contrastive, against the copied cache"}
    rows = [
        [
            f"`{row['model_type']}`, {row['parameters'] / 1e6:.0f}M",
            baselines[row["method"]],
            f"{row['prompt_length']} + {row['output_length']}",
            *(row["baseline_ms_per_token"], row["ms_per_token"], f"{row['speedup']:.2f}x"),
        ]
        for row in results["rows"]
    ]
    header = ["model", "search", "tokens", "baseline, ms per token", "shared cache, ms per token", "speed-up"]
    return {"model_families": f"{format_table(header, rows)}\n\n{format_machine(results)}"}


def build_structured_tables(results: Row) -> dict[str, str]:
    extraction, rows = results["extraction"], []
    for step in results["step"]:
        label = f"a constrained step / a free one, batch {step['batch']}, without speculation"
        rows.append([label, f"{step['ratio']:.2f}x ({step['constrained_ms']} and {step['free_ms']} ms)"])
    speedups = f"{extraction['speedup']:.2f}x; {extraction['decode_speedup']:.2f}x without the prefill"
    rows.append(["speed-up of an extraction by speculation, batch 1", speedups])
    rows.append(["tokens per pass with speculation", extraction["tokens_per_pass"]])
    for refusal in results["refusals"]:
        value = f"{refusal['ms']} ms; another stream pauses for at most {refusal['gap_ms']} ms"
        rows.append([f"the server's {refusal['status']} for a schema: {refusal['schema']}", value])
    table = format_table([shorten_model_name(results["model"]), ""], rows)
    return {"structured": f"{table}\n\n{format_machine(results)}"}


def build_offline_tables(results: Row) -> dict[str, str]:
    def describe_run(row: Row) -> str:
        return f"{row['prompts']} prompts, {shorten_model_name(row['model'])} with {row['layers']} layers"

    rows = []
    if row := results.get("baseline"):
        label = f"`generate_batch`, whose tokens are the same for {row['same_outputs']} prompts"
        rows.append([describe_run(row), mean(row["seconds"]), label, row["transformers_seconds"]])
    if row := results.get("scaling"):
        rows.append([describe_run(row), mean(row["seconds"]), "`LLM` on ten times the prompts", row["scaled_seconds"]])
    cells = [
        [run, f"{ours:.1f}", label, f"{other:.1f}", f"**{other / ours:.2f}x**"] for run, ours, label, other in rows
    ]
    table = format_table(["workload", "`LLM`, seconds", "against", "seconds", "ratio"], cells)
    return {"offline": f"{table}\n\n{format_machine(results)}"}


def build_grpo_tables(results: Row) -> dict[str, str]:
    """The two sample different texts, so the speed-up compares tokens per second."""
    keys = "fastdecode_seconds", "fastdecode_tokens", "trl_seconds", "trl_tokens"
    total = {key: sum(row[key] for row in results["rows"]) for key in keys}
    total |= {"step": "all", "logprob_error": max(row["logprob_error"] for row in results["rows"])}
    rows = []
    for row in [*results["rows"], total]:
        seconds, tokens, trl_seconds, trl_tokens = (row[key] for key in keys)
        speedup = f"**{tokens / seconds / (trl_tokens / trl_seconds):.2f}x**"
        timings = f"{tokens} in {seconds:.1f} s", f"{trl_tokens} in {trl_seconds:.1f} s"
        rows.append([row["step"], *timings, speedup, f"{row['logprob_error']:.1e}"])
    header = ["step", "our tokens", "TRL's tokens", "speed-up", "largest logprob difference from the trainer"]
    return {"grpo": f"{format_table(header, rows)}\n\n{format_machine(results)}"}


def format_targets(targets: list[Row]) -> str:
    def format_value(value: float, unit: str) -> str:
        return f"{value:,g}{unit if unit in ('x', '%') else f' {unit}'}"

    rows = [
        [
            row["workload"],
            f"{'at least' if row['is_minimum'] else 'at most'} {format_value(row['target'], row['unit'])}",
            "not measured" if row["measured"] is None else format_value(row["measured"], row["unit"]),
            {True: "yes", False: "no", None: None}[row["is_met"]],
        ]
        for row in targets
    ]
    return format_table(["workload", "target", "measured", "met"], rows)


def format_columns(rows: list[Row], columns: dict[str, str]) -> str:
    """`columns` maps each key of a row to its heading."""
    return format_table(columns.values(), ([row[key] for key in columns] for row in rows))


def group_rows(rows: list[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return dict(groups)


def format_gpu_speedups(generation_rows: list[Row]) -> str:
    """The speed-up of `generate` over each baseline, with a column for each model."""
    speeds = {(row["model"], row["method"], row["implementation"]): row["tokens_per_s"] for row in generation_rows}
    models = list(dict.fromkeys(model for model, _, _ in speeds))
    rows = []
    for method, label in GPU_METHOD_LABELS.items():
        for baseline in GPU_BASELINES:
            pairs = [[speeds.get((model, method, name)) for name in ("generate", baseline)] for model in models]
            if any(map(all, pairs)):
                rows.append([label, baseline, *(f"**{a / b:.1f}x**" if a and b else None for a, b in pairs)])
    return format_table(["`generate` with", "against", *models], rows)


def format_gpu_checks(results: Row) -> str:
    lines = [
        f"Tests: {row['passed']} passed, {row['failed']} failed, {row['skipped']} skipped"
        f"{'.' if row['is_complete'] else ', before the run was interrupted.'}"
        for row in results.get("tests", [])
    ]
    for row in results.get("commands", []):
        if "skipped" in row:
            lines.append(f"`fastdecode {row['command']}` was skipped: {row['skipped']}.")
        else:
            lines.append(
                f"`fastdecode {row['command']}`: {row['token_count']} tokens, {row['replay_count']} graph replays, "
                f"{len(row['captured_kernels'])} Triton kernels in the graphs."
            )
    for (tool,), rows in group_rows([row for row in results.get("sanitizer", []) if "tool" in row], "tool").items():
        clean_count = sum(row["is_clean"] for row in rows)
        lines.append(f"compute-sanitizer's {tool}: {clean_count} of {len(rows)} workloads without an error.")
    failed_jobs = dict.fromkeys(row["job"] for row in results.get("errors", []))
    lines += [f"The job `{name}` had an error or a timeout, so its results are incomplete." for name in failed_jobs]
    return "\n".join(f"- {line}" for line in lines)


def build_gpu_tables(results: Row) -> dict[str, str]:
    """The README has the targets and the speed-ups, and docs/gpu.md the measurements behind them."""
    machine = f"{results['machine']['device']}, {results['gb_per_s']:,} GB/s measured; {format_versions(results)}."
    generation_rows = results.get("generation", []) + results.get("compiled", [])
    labels, bandwidth = {"model": "model", "method": "method"}, {"bandwidth_percent": "% of bandwidth"}
    speed = {"implementation": "implementation", "tokens_per_s": "tokens/s"}
    first_token = {"median_first_token_ms": "first token, median ms", "max_first_token_ms": "maximum ms"}
    kernel_rows = [
        row | {"bandwidth_percent": row["bandwidth_percent"] or None}
        for group in group_rows(results.get("kernels", []), "operation").values()
        for row in group
    ]
    tables = {
        "Generation": (
            [row for group in group_rows(generation_rows, "model", "method").values() for row in group],
            labels | speed | {"step_ms": "step, ms"} | bandwidth,
        ),
        "Accuracy": (
            results.get("accuracy"),
            {"model": "model", "implementation": "implementation", "rms_error": "RMS logit error"}
            | {"argmax_match_percent": "% of steps with float32's argmax"},
        ),
        "Forward pass": (results.get("step"), {"model": "model", "tree": "tokens", "us": "us"} | bandwidth),
        "Speculative step": (results.get("speculation"), {"model": "model", "tree": "tree", "us": "us"}),
        "Engine": (results.get("engine"), labels | speed | first_token),
        "Kernels": (
            kernel_rows,
            {"operation": "operation", "implementation": "implementation", "us": "us"} | bandwidth,
        ),
    }
    sections = [machine, format_gpu_checks(results)]
    sections += [f"### {title}\n\n{format_columns(*table)}" for title, table in tables.items() if table[0]]
    headline = [format_gpu_speedups(generation_rows), format_targets(results["targets"]), machine]
    return {"gpu": "\n\n".join(filter(None, sections)), "gpu_headline": "\n\n".join(headline)}


def compute_token_rate(rows: list[Row], name: str, category: str, unit: str) -> float | None:
    """The tokens after the first per `unit`, over the outputs of `category`, or of "all"."""
    rows = [row for row in rows if row.get("implementation") == name and category in (row["category"], "all")]
    return sum(row["token_count"] for row in rows) / sum(row[unit] for row in rows) if rows else None


def format_speculation_part(part: str, rows: list[Row]) -> str:
    measured = [row for row in rows if "implementation" in row]
    names, categories = (list(dict.fromkeys(row[key] for row in measured)) for key in ("implementation", "category"))
    is_timed, lines = not part.startswith("passes"), []
    for name in names:
        lines.append(cells := [SPECULATION_LABELS.get(name, name)])
        for category in ["all", *sorted(categories)]:
            if not is_timed:
                cells.append(f"{compute_token_rate(rows, name, category, 'pass_count'):.2f}")
                continue
            rate, baseline = (compute_token_rate(rows, other, category, "decode_seconds") for other in (name, names[0]))
            cells.append(f"{rate:.0f} tokens/s" if name == names[0] else f"{rate / baseline:.2f}x")
        own_rows = [row for row in measured if row["implementation"] == name]
        if is_timed:
            total_rate, baseline = (compute_token_rate(rows, other, "all", "seconds") for other in (name, names[0]))
            pass_rate = compute_token_rate(rows, name, "all", "pass_count") if "pass_count" in own_rows[0] else None
            cells += [f"{total_rate / baseline:.2f}x", pass_rate and f"{pass_rate:.2f}"]
        cells.append(f"{sum(row['is_same'] for row in own_rows)}/{len(own_rows)}")
    header = [
        "SmolLM2-" + part.split("/")[1],
        "all",
        *sorted(categories),
        *["with prefill", "tokens per pass"] * is_timed,
    ]
    return f"{format_table([*header, 'same tokens'], lines)}\n\nOutputs left out as loops: {len(rows) - len(measured)}."


def format_speculation_headline(results: Row) -> str:
    baselines, lines = ("no speculation", "CTranslate2", "llama.cpp", "transformers, prompt lookup"), []
    for part in sorted(part for part in results if part.startswith(("greedy", "sampling"))):
        get_rate = functools.partial(compute_token_rate, results[part], category="all", unit="decode_seconds")
        ratios = [
            rate and f"{get_rate('cold') / rate:.2f}x / **{get_rate('warm') / rate:.2f}x**"
            for rate in map(get_rate, baselines)
        ]
        lines.append([part.replace("/", ", SmolLM2-"), *ratios])
    return format_table(["with speculation, cold / warm, against", *baselines], lines)


def build_speculation_tables(results: Row) -> dict[str, str]:
    tables = defaultdict(list)
    for part, rows in sorted((item for item in results.items() if item[0] != "machine"), key=lambda item: item[0]):
        if part.startswith("overhead"):
            cases = ("random drafts", "batch 64")
            rates = [
                [compute_token_rate(rows, name, case, "decode_seconds") for name in ("no speculation", "default")]
                for case in cases
            ]
            lines = [(case, f"{plain / default:.3f}x") for case, (plain, default) in zip(cases, rates, strict=True)]
            table = format_table(["SmolLM2-" + part.split("/")[1], "time / time without speculation"], lines)
        else:
            table = format_speculation_part(part, rows)
        tables["speculation_" + part.split("/")[0]].append(table)
    tables["speculation_machine"], tables["speculation_headline"] = (
        [format_machine(results)],
        [format_speculation_headline(results)],
    )
    return {name: "\n\n".join(parts) for name, parts in tables.items()}


TABLE_BUILDERS = {
    "headline.json": build_headline_tables,
    "cpu.json": build_case_tables,
    "costs.json": build_cost_tables,
    "paged_cache.json": build_paged_cache_tables,
    "speculation.json": build_speculation_tables,
    "structured.json": build_structured_tables,
    "offline.json": build_offline_tables,
    "grpo.json": build_grpo_tables,
    "model_sweep.json": build_sweep_tables,
    "model_families.json": build_family_tables,
    "gpu.json": build_gpu_tables,
}


def load_results(file_name: str) -> Row | None:
    path = RESULTS_DIRECTORY / file_name
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def render_pages() -> dict[Path, str]:
    """Each page, with the text between its `<!-- name -->` and `<!-- /name -->` comments regenerated."""
    tables: dict[str, str] = {}
    for file_name, build_tables in TABLE_BUILDERS.items():
        if results := load_results(file_name):
            tables |= build_tables(results)

    def replace_section(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- {name} -->\n{tables[name]}\n<!-- /{name} -->" if name in tables else match[0]

    paths = ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))
    section = re.compile(r"<!-- (\w+) -->.*?<!-- /\1 -->", re.DOTALL)
    return {path: section.sub(replace_section, path.read_text(encoding="utf-8")) for path in paths}


def draw_chart(results: Row, path: Path) -> None:
    from matplotlib.figure import Figure

    bars = [
        (0, "contrastive, transformers 4.55.4", "contrastive-4", REFERENCE),
        (1, "contrastive, fastdecode.generate", "contrastive-4", "generate"),
        (2, "contrastive, fastdecode.Decoder", "contrastive-4", "Decoder"),
        (3.5, f"greedy, transformers {results['machine']['versions']['transformers']}", "greedy", "transformers"),
        (4.5, "greedy, fastdecode.generate", "greedy", "generate"),
        (5.5, "greedy, fastdecode.Decoder", "greedy", "Decoder"),
        (6.5, "greedy, CTranslate2", "greedy", "ctranslate2"),
    ]
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.subplots()
    ticks = {}
    for position, label, method, implementation in bars:
        if latencies := get_latencies(results, method, implementation):
            color = "#1f6fb5" if "fastdecode" in label else "#9a9a9a"
            axes.bar_label(axes.barh(position, geometric_mean(latencies), color=color), fmt="%.0f", padding=3)
            ticks[position] = label
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("ms per step, prefill included (shorter is faster)")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    for page_path, text in render_pages().items():
        page_path.write_text(text, encoding="utf-8")
    if headline_results := load_results("headline.json"):
        draw_chart(headline_results, ROOT / "docs" / "speed.png")
