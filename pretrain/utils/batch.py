"""The host-side batch type, and the label of positions that have no target."""

import numpy as np

Batch = dict[str, np.ndarray]
"""Named arrays whose first axis is the row. `tokens`, `positions` and `segments` have shape [rows, length]."""

IGNORE_INDEX = -1
"""The label of a position that is excluded from losses and metrics."""
