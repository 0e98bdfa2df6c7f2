"""The default that depends on how much data there is."""

import math


def default_batch_size(rows: int) -> int:
    """A power of two near the row count's root: small logs need steps, and large ones speed."""
    return 2 ** min(max(round(math.log2(max(rows, 1)) / 2), 5), 14)
