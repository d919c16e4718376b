"""The n-gram keys of constants.py, and the slots and tags that are cut from them."""

import triton
import triton.language as tl

from fastdecode_kernels.speculative import constants

SUFFIX_LENGTH = tl.constexpr(constants.SUFFIX_LENGTH)
ORDER_COUNT = tl.constexpr(constants.TABLE_ORDER_COUNT)
ROW_WIDTH = tl.constexpr(constants.ROW_WIDTH)
LABEL_BITS, LABEL_MASK = tl.constexpr(constants.LABEL_BITS), tl.constexpr(constants.LABEL_MASK)
PROB_BITS, PROB_MASK = tl.constexpr(constants.PROB_BITS), tl.constexpr(constants.PROB_MASK)
TOKEN_BITS, TOKEN_MASK = tl.constexpr(constants.TOKEN_BITS), tl.constexpr(2**constants.TOKEN_BITS - 1)
TAG_MASK = tl.constexpr(constants.TAG_MASK)
LENGTH_COLUMN, PAUSE_COLUMN = tl.constexpr(constants.LENGTH_COLUMN), tl.constexpr(constants.PAUSE_COLUMN)
STATE_WIDTH, INPUT_WIDTH = tl.constexpr(constants.STATE_WIDTH), tl.constexpr(constants.INPUT_WIDTH)
ROW_COLUMN, SALT_COLUMN = tl.constexpr(constants.ROW_COLUMN), tl.constexpr(constants.SALT_COLUMN)
LABEL_COLUMN, MAX_LENGTH_COLUMN = tl.constexpr(constants.LABEL_COLUMN), tl.constexpr(constants.MAX_LENGTH_COLUMN)

_SLOT_SHIFT, _TAG_SHIFT = tl.constexpr(constants.SLOT_SHIFT), tl.constexpr(constants.TAG_SHIFT)
_HISTORY_SLOT_COUNT = tl.constexpr(2**constants.HISTORY_SLOT_BITS)


@triton.jit
def get_tags(keys: tl.tensor) -> tl.tensor:
    return (keys >> _TAG_SHIFT) & TAG_MASK


@triton.jit
def get_table_offsets(keys: tl.tensor, slot_count: tl.tensor) -> tl.tensor:
    return ((keys >> _SLOT_SHIFT) & (slot_count - 1)) * ROW_WIDTH


@triton.jit
def get_history_offsets(keys: tl.tensor, row: tl.tensor) -> tl.tensor:
    return row * _HISTORY_SLOT_COUNT + ((keys >> _SLOT_SHIFT) & (_HISTORY_SLOT_COUNT - 1))
