"""Maps token prefixes to the blocks that hold them. No tensors."""

import array
import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from fastdecode.cache.spec import BLOCK_SIZE


def compute_root_key(cache_salt: str | None, has_hidden_states: bool) -> bytes:
    """The parent key of a sequence's first block. Blocks without hidden states are a miss for contrastive search."""
    return hashlib.sha256(ascii((cache_salt, has_hidden_states)).encode()).digest()


def extend_block_keys(block_keys: list[bytes], root_key: bytes, token_ids: Sequence[int]) -> None:
    """Appends a key for each full block of `token_ids` that has none: a hash of its parent's key and its tokens."""
    for start in range(len(block_keys) * BLOCK_SIZE, len(token_ids) - BLOCK_SIZE + 1, BLOCK_SIZE):
        content = array.array("q", token_ids[start : start + BLOCK_SIZE]).tobytes()
        block_keys.append(hashlib.sha256((block_keys[-1] if block_keys else root_key) + content).digest())


class PrefixCache:
    """The cached blocks of one pool. Those that no sequence references are evicted least recently used first."""

    def __init__(self) -> None:
        self.blocks: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()

    def insert_block(self, key: bytes, block: int) -> None:
        if key not in self.blocks and block not in self.keys:
            self.blocks[key], self.keys[block] = block, key

    def evict_block(self) -> int:
        block, _ = self.evictable.popitem(last=False)
        del self.blocks[self.keys.pop(block)]
        return block
