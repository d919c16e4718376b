"""Chooses how many draft tokens a pass verifies: those whose expected gain exceeds their measured cost."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastdecode.speculative.context import DraftContext
from fastdecode.speculative.drafter import DraftNode

PASS_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)  # tokens; no draft extends a pass beyond the last
MAX_DEVICE_NODE_COUNT = 16  # the device adds nodes one after another, and more gain less than they cost
_MAX_TOKEN_PRICE = 0.7  # too few drafts are likelier than this to pay for the drafting
_SPEEDUP_DECAY = 0.9
_MIN_GAIN = 1.03


class PassCosts(NamedTuple):
    """The measured time of a decode pass. A pass of one token is a plain step, and the others include drafting."""

    seconds: Sequence[float]  # for each of `PASS_SIZES`, with an empty context
    row_seconds: float  # what each token of a row's context adds
    node_seconds: float  # what it adds for each further node of the row

    def estimate_seconds(self, token_count: int, row_count: int, context_length: float) -> float:
        context_seconds = row_count * self.row_seconds + (token_count - row_count) * self.node_seconds
        return self.seconds[bisect.bisect_left(PASS_SIZES, token_count)] + context_length * context_seconds


class PassLoad(NamedTuple):
    """A decode pass without drafts."""

    row_count: int
    token_count: int  # more than `row_count` if there are contrastive rows
    context_length: float  # the mean of the rows


def list_relative_costs(costs: PassCosts, load: PassLoad) -> list[tuple[int, float]]:
    """Each number of draft tokens that fills a pass size, with the time of that pass relative to the plain one."""
    seconds = costs.estimate_seconds(load.token_count, load.row_count, load.context_length)
    return [
        (size - load.token_count, costs.estimate_seconds(size, load.row_count, load.context_length) / seconds)
        for size in PASS_SIZES
        if size > load.token_count
    ]


def get_token_price(relative_costs: Sequence[tuple[int, float]], count: int = 0, cost: float = 1.0) -> float:
    """The lowest relative cost per token of any extension of a pass that has `count` draft tokens and `cost`."""
    prices = ((other - cost) / (size - count) for size, other in relative_costs if size > count)
    return min(prices, default=math.inf)


def can_drafts_pay(relative_costs: Sequence[tuple[int, float]], row_count: int) -> bool:
    return row_count * get_token_price(relative_costs) < _MAX_TOKEN_PRICE


def select_nodes(
    streams: Sequence[Iterator[DraftNode]],
    contexts: Sequence[DraftContext],
    relative_costs: Sequence[tuple[int, float]],
    row_count: int,
) -> list[list[DraftNode]]:
    """A prefix of each row's stream. The rows compete for the pass, so a row may get no node.

    It maximises tokens minus time, where time is valued at the recent rate of tokens. That maximises the long-run rate.
    """
    rate = row_count + sum(context.speedup - 1 for context in contexts)
    tagged_streams = [zip(itertools.repeat(row), stream) for row, stream in enumerate(streams)]
    merged = heapq.merge(*tagged_streams, key=lambda pair: -pair[1].prob)
    pairs: list[tuple[int, DraftNode]] = []
    best_value, best_count, best_cost, gain = 0.0, 0, 1.0, 0.0
    for count, cost in relative_costs:
        for pair in itertools.islice(merged, count - len(pairs)):
            pairs.append(pair)
            gain += pair[1].prob
        if (value := gain - rate * (cost - 1)) > best_value:
            best_value, best_count, best_cost = value, len(pairs), cost
        if len(pairs) < count or pairs[-1][1].prob <= rate * get_token_price(relative_costs, count, cost):
            break
    selected: list[list[DraftNode]] = [[] for _ in streams]
    for row, node in pairs[:best_count]:
        selected[row].append(node)
    for context, nodes in zip(contexts, selected, strict=True):
        excess = 1 + sum(node.prob for node in nodes) - context.speedup * best_cost
        context.speedup = max(1.0, context.speedup + (1 - _SPEEDUP_DECAY) * excess / best_cost)
    return selected


def estimate_accepted_count(node_count: int) -> float:
    """The draft tokens that a tree of `node_count` nodes has accepted on typical text."""
    return 0.25 * math.log2(node_count) + 0.2 * (node_count > 1)


def select_node_count(costs: PassCosts, load: PassLoad) -> int:
    """One size for all rows, for a device that drafts after the host has launched the pass."""

    def compute_rate(node_count: int) -> float:
        seconds = costs.estimate_seconds(load.row_count * node_count, load.row_count, load.context_length)
        gain = 1 + estimate_accepted_count(node_count)
        return gain / seconds * (_MIN_GAIN if node_count == 1 else 1)

    max_count = min(MAX_DEVICE_NODE_COUNT, PASS_SIZES[-1] // load.row_count)
    return max((2**bits for bits in range(max_count.bit_length())), key=compute_rate, default=1)


def should_any_draft(contexts: Sequence[DraftContext]) -> bool:
    """Asks every context, since that advances its pause."""
    return sum(context.should_draft() for context in contexts) > 0
