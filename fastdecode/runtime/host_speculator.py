"""Speculation that the host drives: a pass computes a tree's logits, and the ordinary sampler walks down the tree.

The sampler runs once per output token, in order, so penalties, grammars and logits processors need no rollback.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdecode.ops.step import select_top_candidates
from fastdecode.runtime.assistant import AssistantDrafter
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.speculative import controller
from fastdecode.speculative.config import SpeculationConfig
from fastdecode.speculative.context import DraftContext, SpeculationStats, TreeCursor
from fastdecode.speculative.controller import PASS_SIZES, PassCosts, PassLoad
from fastdecode.speculative.drafter import NgramDrafter, build_tree
from fastdecode.speculative.ngram_table import TOP_COUNT
from fastdecode.speculative.tree import DraftTree

Contexts = Sequence[DraftContext | None]  # one for each row; None if the row takes no drafts


class HostSpeculator:
    """`get_costs` is called only when the controller needs the costs, since it may have to measure them."""

    def __init__(
        self,
        runner: ModelRunner,
        config: SpeculationConfig,
        drafter: NgramDrafter,
        get_costs: Callable[[], PassCosts],
        stats: SpeculationStats,
        assistant: AssistantDrafter | None = None,
    ) -> None:
        self._runner, self._config, self._drafter, self._get_costs = runner, config, drafter, get_costs
        self._stats, self.assistant = stats, assistant

    def add_drafts(self, rows: Sequence[ScheduledRow], contexts: Contexts) -> list[ScheduledRow]:
        """The decode `rows`, with a tree in those that draft. The caller allocates the slots of the trees."""
        rows, node_count = list(rows), self._config.node_count
        for context in filter(None, contexts):
            context.cursor = None
        active = {index: context for index, context in enumerate(contexts) if context and context.max_depth > 0}
        relative_costs: list[tuple[int, float]] = []
        if not active:
            return rows
        if node_count is None:
            token_count = sum(row.token_count for row in rows)
            if token_count >= PASS_SIZES[-1]:
                return rows
            load = PassLoad(len(rows), token_count, sum(row.sequence.length for row in rows) / len(rows))
            relative_costs = controller.list_relative_costs(self._get_costs(), load)
            can_pay = controller.can_drafts_pay(relative_costs, len(rows))
            if self.assistant is not None and can_pay:
                self.assistant.set_hints(list(active.values()), controller.get_token_price(relative_costs))
        elif self.assistant is not None:
            self.assistant.set_hints(list(active.values()), 0.0, node_count - 1)
        for context in active.values():
            context.hint_forced_tokens()
        if node_count is None:
            active = {index: c for index, c in active.items() if c.hint is not None or (can_pay and c.should_draft())}
        if not active:
            return rows
        streams = [self._drafter.generate_nodes(c, min(c.max_depth, self._config.max_depth)) for c in active.values()]
        if node_count is None:
            selected = controller.select_nodes(streams, list(active.values()), relative_costs, len(rows))
        else:
            selected = [list(itertools.islice(stream, node_count - 1)) for stream in streams]
        for (index, context), nodes in zip(active.items(), selected, strict=True):
            context.hint = None
            context.record_drafts(sum(node.unscaled_prob for node in nodes))
            tree = build_tree(context.token_ids[-1], nodes)
            rows[index] = rows[index]._replace(token_count=len(tree), draft=tree)
        return rows

    def execute_forward(self, rows: Sequence[ScheduledRow], contexts: Contexts) -> tuple[Tensor, Tensor | None]:
        """As `ModelRunner.execute_forward`, but the logits of the drafts are kept for `accept_tokens`."""
        logits, accepted_token_ids = self._runner.execute_forward(rows)
        if all(row.draft is None for row in rows):
            return logits, accepted_token_ids
        if self._runner.graph_runner is not None:  # the next replay overwrites them
            logits = logits.clone()
            accepted_token_ids = None if accepted_token_ids is None else accepted_token_ids.clone()
        top = select_top_candidates(logits.float() if logits.dtype == torch.float64 else logits, TOP_COUNT)
        top_probs, top_token_ids, is_invalid = (tensor.cpu().numpy() for tensor in top)
        start = len(rows)
        for index, (row, context) in enumerate(zip(rows, contexts, strict=True)):
            if context is not None and (tree := row.draft) is not None:
                nodes = [index, *range(start, end := start + len(tree) - 1)]
                if not is_invalid[nodes].any():
                    self._drafter.recycle_outputs(context, tree, top_token_ids[nodes], top_probs[nodes])
                    context.cursor = TreeCursor(tree, 0, row.sequence.length - 1, logits[start:end])
                elif len(tree) > 1:
                    logits[index] = self._recompute_root(row.sequence, tree)
                self._stats.draft_token_count += end - start
                start = end
        return logits[: len(rows)], accepted_token_ids

    def _recompute_root(self, sequence: SequenceState, tree: DraftTree) -> Tensor:
        """A mask does not stop the NaN of a draft that overflowed. As a prefill row, the root is not counted again."""
        self._runner.clear_slots(sequence, range(sequence.length, sequence.length + len(tree) - 1))
        sequence.length -= 1
        return self._runner.execute_forward([ScheduledRow(sequence, 1, tree.token_ids[:1])])[0][0]

    def accept_tokens(self, sequences: Sequence[SequenceState], contexts: Contexts) -> dict[int, Tensor]:
        """Appends each sequence's pending token if its tree has it. Returns the logits [V] after those, by row."""
        logits, table_indices = {}, []
        for index, context in enumerate(contexts):
            if context is None or (cursor := context.cursor) is None:
                continue
            node = cursor.tree.children.get((cursor.node, context.token_ids[-1]))
            context.cursor = None if node is None else cursor._replace(node=node)
            if node is not None:
                context.record_accepted(1)
                logits[index] = cursor.logits[node - 1]
                table_indices.append(cursor.context_length + node)
        if logits:
            self._runner.accept_draft_nodes([sequences[index] for index in logits], table_indices)
            self._stats.accepted_draft_token_count += len(logits)
        return logits
