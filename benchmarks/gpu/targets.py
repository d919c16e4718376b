"""The project's performance targets on an H100 in bfloat16, each beside the figure that a report measured."""

from typing import Any

H100_GB_PER_S = 3000  # of a device-to-device copy, read plus written

type Row = dict[str, Any]


def _find_value(rows: list[Row], field: str, **labels: str) -> float | None:
    return next((row[field] for row in rows if labels.items() <= row.items()), None)


def _divide(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else round(numerator / denominator, 2)


def compute_targets(results: dict[str, Any]) -> list[Row]:
    """Only the targets for tokens/s are bound by bandwidth, and are scaled to the measured one."""
    targets: list[Row] = []

    def add_target(workload: str, unit: str, target: float, is_minimum: bool, measured: float | None) -> None:
        is_met = None if measured is None else measured >= target if is_minimum else measured <= target
        values = {"unit": unit, "target": target, "is_minimum": is_minimum, "measured": measured, "is_met": is_met}
        targets.append({"workload": workload} | values)

    def find_generation(field: str, model: str, method: str, implementation: str) -> float | None:
        rows = results.get("generation", [])
        return _find_value(rows, field, model=model, method=method, implementation=implementation)

    def find_kernel(field: str, operation: str) -> float | None:
        return _find_value(results.get("kernels", []), field, operation=operation, implementation="fastdecode")

    for model, tokens_per_s in (("Llama-1B", 1000), ("Llama-8B", 175)):
        target = round(tokens_per_s * results["gb_per_s"] / H100_GB_PER_S)
        measured = find_generation("tokens_per_s", model, "greedy", "Decoder")
        add_target(f"{model}: greedy, batch 1", "tokens/s", target, True, measured)
        step_times = (find_generation("step_ms", model, method, "Decoder") for method in ("contrastive-4", "greedy"))
        add_target(f"{model}: contrastive step (k 4) / greedy step", "x", 1.1, False, _divide(*step_times))
        steps = results.get("step", [])
        pass_times = (_find_value(steps, "us", model=model, tree=tree) for tree in ("16-node tree", "1 token"))
        add_target(f"{model}: pass of a 16-node tree / of 1 token", "x", 1.15, False, _divide(*pass_times))
        names = ("transformers 4.55.4", "generate")
        speedup = _divide(*(find_generation("call_ms", model, "contrastive-4", name) for name in names))
        add_target(f"{model}: contrastive search, speed-up over transformers 4.55.4", "x", 10, True, speedup)
        second_call_ms = find_generation("second_call_ms", model, "greedy", "generate")
        overhead = _divide(second_call_ms, find_generation("call_ms", model, "greedy", "Decoder"))
        add_target(f"{model}: second call of `generate` / `Decoder`", "x", 1.15, False, overhead)
    for row_count, microseconds in ((1, 11), (128, 26)):
        measured = find_kernel("us", f"sample, top_k 50, top_p 0.9, {row_count} x 128256")
        add_target(f"sampler, top-k 50 and top-p 0.9, batch {row_count}", "us", microseconds, False, measured)
    measured = find_kernel("bandwidth_percent", "penalty, 32 rows, k 8, 2048 x 4096")
    add_target("penalty kernel, share of bandwidth", "%", 80, True, measured)
    return targets
