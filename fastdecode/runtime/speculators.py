"""Assembles the speculator of a model runner."""

from typing import Any

from fastdecode.models import families
from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.support import inspect_model
from fastdecode.ops.backend import verify_kernel
from fastdecode.runtime.assistant import AssistantDrafter
from fastdecode.runtime.host_speculator import HostSpeculator
from fastdecode.runtime.input_batch import round_up_to_power_of_two
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.pass_costs import create_device_timer, create_host_timer, get_pass_costs
from fastdecode.speculative.config import SpeculationConfig
from fastdecode.speculative.context import SpeculationStats
from fastdecode.speculative.controller import PassCosts, PassLoad, select_node_count
from fastdecode.speculative.drafter import NgramDrafter
from fastdecode.speculative.ngram_table import TOP_COUNT, NgramTable
from fastdecode.speculative.self_test import check_speculation_kernels
from fastdecode.speculative.warm_table import load_warm_table
from fastdecode_kernels.speculative.constants import MAX_TREE_SIZE, MAX_VOCAB_SIZE

_MAX_PADDING_FRACTION = 0.005


def can_speculate(model: CausalLM) -> bool:
    return TOP_COUNT <= model.vocab_size <= MAX_VOCAB_SIZE


def can_draft_on_device(model: CausalLM, config: SpeculationConfig, row_count: int) -> bool:
    """An assistant, recurrent states, or fixed trees of over `MAX_TREE_SIZE` nodes in all need the host."""
    if model.cache_spec.states:
        return False
    token_count = round_up_to_power_of_two(row_count) * round_up_to_power_of_two(config.node_count or 1)
    if config.assistant_model is not None or (config.node_count and token_count > MAX_TREE_SIZE):
        return False
    return verify_kernel("speculation", model.cache_spec.device, check_speculation_kernels)


def select_device_node_count(
    model: CausalLM, max_graphs: int, config: SpeculationConfig, row_count: int, context_length: float
) -> int:
    if config.node_count is not None or row_count > MAX_TREE_SIZE // 2:
        return config.node_count or 1
    row_count, costs = round_up_to_power_of_two(row_count), get_pass_costs(model, max_graphs, create_device_timer)
    return select_node_count(costs, PassLoad(row_count, row_count, context_length))


def get_assistant_unsupported_reason(assistant_model: Any, vocab_size: int) -> str | None:
    """Checkpoints with one tokenizer may pad their embeddings to different sizes."""
    model = families.unwrap_model(assistant_model) if hasattr(assistant_model, "modules") else None
    if not hasattr(model, "generation_config"):
        raise TypeError(f"assistant_model must be a transformers model, got {type(assistant_model).__name__}.")
    support = inspect_model(assistant_model)
    if reason := support.unsupported_reason:
        return f"the assistant cannot use the shared cache, as {reason}"
    if support.structure is not None and support.structure.state_calls:
        return "the assistant has recurrent layers, whose state cannot drop rejected drafts"
    if abs((support.vocab_size or 0) - vocab_size) > _MAX_PADDING_FRACTION * vocab_size:
        return f"the assistant has {support.vocab_size} tokens in its vocabulary, and the model {vocab_size}"
    return None


def create_host_speculator(
    runner: ModelRunner,
    config: SpeculationConfig,
    stats: SpeculationStats,
    recycled_table: NgramTable | None = None,
    assistant_runner: ModelRunner | None = None,
) -> HostSpeculator:
    """`assistant_runner` runs `config.assistant_model`, and has a row for each of `runner`'s that may draft."""

    def get_costs(runner: ModelRunner) -> PassCosts:
        return get_pass_costs(runner.model, runner.max_graphs, create_host_timer)

    model, assistant = runner.model, None
    if assistant_runner is not None:
        relative_cost = (
            0 if config.node_count else get_costs(assistant_runner).seconds[0] / get_costs(runner).seconds[0]
        )
        assistant = AssistantDrafter(assistant_runner, config, model.vocab_size, relative_cost)
    drafter = NgramDrafter(model.vocab_size, recycled_table or NgramTable.create_empty(), load_warm_table(model.config))
    return HostSpeculator(runner, config, drafter, lambda: get_costs(runner), stats, assistant)
