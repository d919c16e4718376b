"""Constants that the kernels and the PyTorch implementations share. Importing this does not import Triton."""

MIN_TEMPERATURE = 1e-5  # a lower temperature selects the argmax
MAX_TEMPERATURE = 1e30  # its reciprocal is a normal float32, so -inf / temperature stays -inf
MIN_NOISE = 1e-30  # a noise of 0 would give a dropped token the score 0 / 0
MIN_NORM = 1e-12
TRUNCATION_FILTERS = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_n_sigma")  # the default kernel has none

# The vocabulary is divided into spans, and a span's runs are assigned to its groups round-robin. Tokenizers give
# frequent tokens adjacent ids, and interleaving spreads those over many groups. A run is at least one memory sector.
RUN_SIZE = 16
GROUP_SIZE = 128
GROUPS_PER_SPAN = 64
SPAN_SIZE = GROUP_SIZE * GROUPS_PER_SPAN

# SplitMix64's constants, as int64.
GAMMA = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64

BLOCK_SIZE = 16  # tokens in one block of the paged cache
MAX_HEAD_SIZE = 256  # of the attention kernel; larger heads use the wide one
MAX_WIDE_VALUE_SIZE = 512

L2_NORM_EPSILON = 1e-6  # of the delta rule's queries and keys, as in flash-linear-attention
