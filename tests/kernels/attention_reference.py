"""Random paged batches of token trees, and their attention in float64. Shares no code with the package."""

import math
import random
from typing import NamedTuple

import torch

from fastdecode.ops.paged_attention import AttentionMetadata
from fastdecode_kernels.constants import BLOCK_SIZE


class Row(NamedTuple):
    context_length: int
    paths: list[list[int]]  # for each node in preorder, the nodes from its root to itself


def make_tree(context_length, node_count, seed=0):
    generator, paths = random.Random(seed), []
    for node in range(node_count):
        previous = paths[-1] if paths else []
        paths.append([*previous[: generator.randint(0, len(previous))], node])
    return Row(context_length, paths)


def make_siblings(context_length, node_count):
    return Row(context_length, [[node] for node in range(node_count)])


def make_chain(context_length, node_count):
    return Row(context_length, [list(range(node + 1)) for node in range(node_count)])


def build_metadata(trees, chains, device, padding=0, table_width=0):
    """Metadata over shuffled blocks, with `padding` extra tokens, and the number of slots that the cache needs."""
    rows = [*trees, *chains]
    block_counts = [math.ceil((row.context_length + len(row.paths)) / BLOCK_SIZE) for row in rows]
    free_blocks = random.Random(0).sample(range(1, sum(block_counts) + 1), sum(block_counts))
    tables = torch.zeros(len(rows), max(1, table_width, *block_counts), dtype=torch.int32)
    starts, positions, slots, subtree_ends = [0], [], [], []
    for table, row, block_count in zip(tables, rows, block_counts, strict=True):
        table[:block_count] = torch.tensor([free_blocks.pop() for _ in range(block_count)])
        starts.append(starts[-1] + len(row.paths))
        positions += [row.context_length + len(path) - 1 for path in row.paths]
        slots += get_slots(table, row.context_length, row.context_length + len(row.paths)).tolist()
        ends = {ancestor: node + 1 for node, path in enumerate(row.paths) for ancestor in path}
        subtree_ends += [ends[node] for node in range(len(row.paths))]
    metadata = AttentionMetadata(
        torch.tensor(starts, dtype=torch.int32, device=device),
        torch.tensor([row.context_length for row in rows], dtype=torch.int32, device=device),
        tables.to(device),
        torch.tensor(positions + [0] * padding, dtype=torch.int64, device=device),
        torch.tensor(slots + [0] * padding, dtype=torch.int64, device=device),
        torch.tensor(subtree_ends + [0] * padding, dtype=torch.int32, device=device),
        len(trees),
        *(max((len(row.paths) for row in group), default=0) for group in (trees, chains)),
    )
    return metadata, (sum(block_counts) + 1) * BLOCK_SIZE


def get_slots(table, start, end):
    positions = torch.arange(start, end, device=table.device)
    return table[positions // BLOCK_SIZE].long() * BLOCK_SIZE + positions % BLOCK_SIZE


def get_visible_slots(table, row, window):
    return get_slots(table, max(row.context_length - window + 1, 0) if window else 0, row.context_length)


def compute_reference(query, key, value, key_cache, value_cache, rows, metadata, config):
    """The output [T, Hq, Dv] of the tokens that are not padding."""
    group_size, outputs = query.shape[1] // key.shape[1], []
    query, key, value, key_cache, value_cache = (x.double().cpu() for x in (query, key, value, key_cache, value_cache))
    for row, table, start in zip(rows, metadata.block_tables.cpu(), metadata.query_starts.tolist(), strict=False):
        context = get_visible_slots(table, row, config.window)
        for node, path in enumerate(row.paths):
            tokens = start + torch.tensor(path)
            position = row.context_length + len(path) - 1
            span = position % config.window + 1 if config.is_chunked else config.window
            keys, values = (
                torch.cat([cache[:, context], new[tokens].transpose(0, 1)], 1)[:, -span:]
                for cache, new in ((key_cache, key), (value_cache, value))
            )
            scores = query[start + node].unflatten(0, (-1, group_size)) @ keys.mT * config.scale
            if config.softcap:
                scores = (scores / config.softcap).tanh() * config.softcap
            if config.sinks is not None:
                scores = torch.cat([scores, config.sinks.double().cpu().view(-1, group_size, 1)], 2)
            outputs.append((scores.softmax(2)[..., : keys.shape[1]] @ values).flatten(0, 1))
    return torch.stack(outputs)
