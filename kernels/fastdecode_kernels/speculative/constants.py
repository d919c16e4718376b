"""The n-gram tables' layout and the drafter's weights, for the host and the kernels. This does not import Triton."""

MAX_TREE_SIZE = 64
SUFFIX_LENGTH = 8  # the longest n-gram that is matched in a sequence's own tokens
HISTORY_LENGTH = 16384  # the most recent tokens of a prompt that are indexed
TABLE_ORDER_COUNT = 4  # the longest n-gram of a table

# The key of an n-gram is (salt + sum(multiplier * (token id + 1))) mod 2**64, from the last token backwards.
KEY_MULTIPLIERS = (
    0x9E3779B97F4A7C15,
    0xBF58476D1CE4E5B9,
    0x94D049BB133111EB,
    0xD6E8FEB86659FD93,
    0xC2B2AE3D27D4EB4F,
    0xA0761D6478BD642F,
    0xE7037ED1A0B428DB,
    0x8EBC6AF09C88C6E3,
)

# A table row is 8 int32, one memory sector: `tag << LABEL_BITS | label`, then `token id << PROB_BITS | probability`.
# The slot is taken from the top bits of a key, and the tag from the bits below them.
ROW_WIDTH = 8
MAX_SLOT_BITS = 20
SLOT_SHIFT, TAG_SHIFT, TAG_MASK = 64 - MAX_SLOT_BITS, 21, 2**23 - 1
LABEL_BITS, PROB_BITS = 8, 11
LABEL_MASK, PROB_MASK = 2**LABEL_BITS - 1, 2**PROB_BITS - 1
MAX_VOCAB_SIZE = 2**20

# A token's probability is sum(weight * its probability in a source) / (1 + sum(weight)), over the sources that know
# the n-gram. Each tuple has an entry per order. The weights maximise the likelihood of SmolLM2-135M's greedy tokens.
HISTORY_WEIGHTS = (0.24, 1.1, 1.7, 1.5, 2.0, 1.1, 1.6, 13.0)
RECYCLED_WEIGHTS = ((0.14, 1.4), (0.3, 3.0), (0.4, 2.3), (2.0, 7.5))  # from another sequence, and from this one
WARM_WEIGHTS = ((0.35, 0.65), (0.4, 0.85), (0.35, 0.85), (1.5, 4.2))  # for a rare n-gram, and for a frequent one

# On the device, each row indexes its own tokens in a table of `position << 43 | tag << 20 | next token id`.
HISTORY_SLOT_BITS, TOKEN_BITS, POSITION_SHIFT = 17, 20, 43
MAX_EDGE_PROB = 0.98

# The columns of a row's state on the device, after its last SUFFIX_LENGTH tokens: its cache length, and whether its
# next pass must have no draft.
LENGTH_COLUMN, PAUSE_COLUMN, STATE_WIDTH = 8, 9, 10
# The columns that the host sends for each row and step. No token is accepted at or after the index `max_length`.
ROW_COLUMN, SALT_COLUMN, LABEL_COLUMN, PROMPT_COLUMN, MAX_LENGTH_COLUMN, MAX_DEPTH_COLUMN, MAX_SIZE_COLUMN = range(7)
INPUT_WIDTH = 7
# The status of a node after a step. A tree with too few drafts is padded with copies of its root.
PADDING, REJECTED, ACCEPTED = range(3)
