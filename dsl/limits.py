"""Limits far above real use, past which an op is refused at once instead of compiling for ever."""

MAX_RANK = 16
MAX_STAGES = 5000
MAX_EXPRESSION_DEPTH = 1000
MAX_INDEX_WEIGHT = 600  # terms in an index or a condition; a larger one is computed, and checked, like data
MAX_INDEX_FACTOR = 2**39  # likewise for the numbers in an index, which could otherwise overflow
MAX_EXTENT = 2**48
MAX_UNROLLED_STATEMENTS = 8192
MAX_VECTOR_LANES = 256

# That a term of a float sum may pass through. Each costs up to eps / 2, and the language promises 100 * eps.
MOST_ROUNDINGS = 198
