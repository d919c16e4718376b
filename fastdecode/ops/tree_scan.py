"""Convolutions and linear recurrences over token trees, with static shapes and no read of a value on the host.

Each of B rows has N nodes in preorder, and a root continues the row's state. `ancestors` [B, N, N] says whether
node j is node i or one of its ancestors. It is None if every node is a root.
"""

import math

import torch
from torch import Tensor


def find_parents(ancestors: Tensor) -> Tensor:
    """[B, N]: each node's parent, and -1 for a root."""
    return (ancestors.tril(-1) * torch.arange(1, ancestors.shape[2] + 1, device=ancestors.device)).amax(2) - 1


def convolve_trees(inputs: Tensor, states: Tensor, weight: Tensor, parents: Tensor | None) -> Tensor:
    """A causal depthwise convolution of `inputs` [B, N, C] after `states` [B, S, C], by `weight` [K, C], in float32."""
    (row_count, node_count, _), state_length, weight = inputs.shape, states.shape[1], weight.float()
    if parents is None:
        context = (states[:, state_length - len(weight) + 1 :] * weight[:-1]).sum(1, keepdim=True)
        return torch.addcmul(context, inputs, weight[-1])
    # The states are a chain that precedes the roots.
    chain = torch.arange(-1, state_length - 1, device=inputs.device).expand(row_count, -1)
    tokens, predecessors = torch.cat([states, inputs], 1), torch.cat([chain, parents + state_length], 1)
    rows, indices = torch.arange(row_count, device=inputs.device)[:, None], predecessors[:, -node_count:]
    output = inputs * weight[-1]
    for lag in range(1, len(weight)):
        output.addcmul_(tokens[rows, indices], weight[-1 - lag])
        indices = predecessors.gather(1, indices)
    return output


def scan_trees(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    ancestors: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Linear attention: a node sets `S = exp(log_decay) * S + outer(key, written)`, and outputs `query @ S`.

    `written` is `value`, or by the delta rule `beta * (value - key @ S)` of the decayed S. `states` [B, H, K, V] is
    read once, and no node's S is built. `query` and `key` are [B, H, N, K], `value` is [B, H, N, V], `log_decay` is
    [B, H, N, 1 or K], and `beta` is [B, H, N, 1]. Returns the outputs and `written`, both [B, H, N, V].
    """
    path_log_decay = log_decay if ancestors is None else ancestors[:, None].to(log_decay.dtype) @ log_decay
    decay = path_log_decay.exp()
    if beta is None:
        output, written = (query * decay) @ states, value
    else:
        output, predicted = (torch.cat([query * decay, key * decay], 2) @ states).chunk(2, 2)
        written = (value - predicted).mul_(beta)
    if ancestors is None:
        return torch.addcmul(output, (query * key).sum(3, keepdim=True), written), written
    differences = path_log_decay[:, :, :, None] - path_log_decay[:, :, None]
    pair_decay = differences.masked_fill_(~ancestors[:, None, :, :, None], -math.inf).exp_()  # [B, H, N, N, 1 or K]

    def compute_scores(vectors: Tensor) -> Tensor:
        if pair_decay.shape[4] == 1:
            return (vectors @ key.mT) * pair_decay[..., 0]
        return (vectors[:, :, :, None] * key[:, :, None] * pair_decay).sum(4)

    if beta is not None:  # a node's prediction includes what its ancestors wrote
        written = torch.linalg.solve_triangular(compute_scores(key) * beta, written, upper=False, unitriangular=True)
    return output + compute_scores(query) @ written, written


def scan_nodes(decay: Tensor, left: Tensor, right: Tensor, states: Tensor, parents: Tensor | None) -> Tensor:
    """Each node's `S = decay * S + outer(left, right)` [B, N, K, V], for a `decay` with one value per element."""
    increments = left.unsqueeze(3) * right.unsqueeze(2)
    if parents is None:
        return increments.addcmul_(decay, states[:, None])
    results, rows = torch.cat([states[:, None], increments], 1), torch.arange(len(states), device=states.device)
    for node in range(parents.shape[1]):
        results[:, node + 1].addcmul_(decay[:, node], results[rows, parents[:, node] + 1])
    return results[:, 1:]
