"""The recurrent layers' part of one forward pass: it splits the ragged tokens into decode trees and prefill chains."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdecode.cache.recurrent_states import RecurrentStateCache
from fastdecode.ops.paged_attention import AttentionMetadata
from fastdecode.ops.tree_scan import find_parents

# (states [B, ...], inputs [B, N, ...]) -> the outputs [B, N, ...], and the updates for `append_tokens` [B, N, ...]
TreeFunction = Callable[..., tuple[Tensor, Sequence[Tensor]]]
# (state [1, ...], inputs [1, N, ...]) -> the outputs [1, N, ...], and the last state; it may modify `state`
ChainFunction = Callable[..., tuple[Tensor, Tensor]]


class RecurrentPass:
    """Each recurrent layer calls `run_layer` once for each of its states, in order. No state is modified.

    `slots` [B] has each row's slot. It may be a slice if the pass has no padding and will not be captured.
    `prefill_lengths` has the token count of each prefill row. `has_drafts` is whether any decode node has a parent.
    """

    def __init__(
        self,
        cache: RecurrentStateCache,
        metadata: AttentionMetadata,
        slots: Tensor | slice,
        prefill_lengths: Sequence[int],
        has_drafts: bool,
    ) -> None:
        self._cache, self._layers, self._metadata, self._slots = cache, iter(cache.layers), metadata, slots
        self._prefill_lengths, self._has_drafts = list(prefill_lengths), has_drafts
        self._tree_shape = metadata.decode_row_count, metadata.max_tree_size
        self._decode_token_count = len(metadata.positions) - sum(prefill_lengths)
        is_full = self._decode_token_count == metadata.decode_row_count * metadata.max_tree_size
        self.has_uniform_trees = is_full and not prefill_lengths  # every row is a decode tree of one size
        self._is_rectangular = is_full and (metadata.max_tree_size == 1 or isinstance(slots, slice))
        self._updates: list[list[Sequence[Tensor]]] = [[] for _ in cache.groups]
        self._stacked_updates: list[Tensor] | None = None
        self._prefill_states: list[list[Tensor]] = [[] for _ in cache.groups]

    @functools.cached_property
    def ancestors(self) -> Tensor | None:
        """Of the decode trees, as `ops.tree_scan` defines them. A padding node has no relatives."""
        if not self._has_drafts:
            return None
        ends = self._metadata.subtree_ends[self._node_tokens]
        nodes = torch.arange(ends.shape[1], device=ends.device)
        return (nodes[:, None] < ends[:, None]).tril()

    @functools.cached_property
    def parents(self) -> Tensor | None:
        return None if self.ancestors is None else find_parents(self.ancestors)

    def run_layer(self, run_trees: TreeFunction, run_chain: ChainFunction, *inputs: Tensor) -> Tensor:
        """`inputs` [T, ...] -> the outputs [T, ...], in the dtype of the first input."""
        group, all_states = next(self._layers)
        states, (decode_count, _), outputs = all_states[self._slots], self._tree_shape, []
        if decode_count:
            output, updates = run_trees(states[:decode_count], *map(self._gather_nodes, inputs))
            self._updates[group].append(updates)
            output = output.flatten(0, 1).to(inputs[0].dtype)
            outputs.append(output if self._is_rectangular else output[self._token_nodes])
        if self._prefill_lengths:
            chunks = (tensor[None, self._decode_token_count :].split(self._prefill_lengths, 1) for tensor in inputs)
            last_states = []
            for row, chunk in enumerate(zip(*chunks, strict=True), decode_count):
                # A slot keeps the state of its previous sequence, which may be NaN.
                state = states[row : row + 1].masked_fill(self._metadata.context_lengths[row] == 0, 0)
                output, state = run_chain(state, *chunk)
                outputs.append(output[0].to(inputs[0].dtype))
                last_states.append(state)
            self._prefill_states[group].append(torch.cat(last_states))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def get_all_states(self) -> tuple[list[Tensor], Tensor]:
        """For a kernel that runs every layer, if `has_uniform_trees`: the cache's tensors, and each row's slot."""
        if isinstance(slots := self._slots, slice):
            slots = torch.arange(slots.start, slots.stop, device="cpu")
        return self._cache.tensors, slots.long().contiguous()

    def set_all_updates(self, updates: list[Tensor]) -> None:
        """That kernel's results, which replace the calls of `run_layer`."""
        self._stacked_updates = updates

    def collect_results(self) -> tuple[list[Tensor], list[Tensor]]:
        """The arguments of `append_tokens`, whose tokens are the [B, N] decode nodes, and of `write_states`."""
        if self._stacked_updates is not None:
            return self._stacked_updates, []
        if next(self._layers, None) is not None:
            raise NotImplementedError("it updates a recurrent state in a function that fastdecode does not implement")
        updates = [torch.stack(parts).flatten(1, 2) for layers in self._updates for parts in zip(*layers, strict=True)]
        return updates, [torch.stack(layers) for layers in self._prefill_states if layers]

    def _gather_nodes(self, tensor: Tensor) -> Tensor:
        if self._is_rectangular:
            return tensor[: self._decode_token_count].unflatten(0, self._tree_shape)
        return tensor[self._node_tokens]

    @functools.cached_property
    def _node_tokens(self) -> Tensor:
        """[B, N]: each node's token. Padding repeats the row's last token, so that no row reads another's NaN."""
        row_count, node_count = self._tree_shape
        starts = self._metadata.query_starts[: row_count + 1, None].long()
        return torch.minimum(starts[:-1] + torch.arange(node_count, device=starts.device), starts[1:] - 1)

    @functools.cached_property
    def _token_nodes(self) -> Tensor:
        """[decode tokens]: each token's index among the flattened nodes."""
        row_count, node_count = self._tree_shape
        starts = self._metadata.query_starts[:row_count].long()
        tokens = torch.arange(self._decode_token_count, device=starts.device)
        rows = torch.searchsorted(starts, tokens, right=True) - 1
        return rows * node_count + (tokens - starts[rows]).clamp(max=node_count - 1)
