"""The prefix method's groups on the GPU, for scores q·k on a line.

The keys that matter to a positive query are the greatest ones, and the larger the query, the fewer
they are. So the queries are grouped by size, the keys are sorted, and each group sums one prefix.

Here `half` is half the range of the keys. It may be an array, with an entry for each point.
"""

from typing import Any, cast

import numpy as np

from ..._core.problems import Array

#: This share of the tail goes on the cut, and the rest on pruning each group's keys.
CUT = 0.5
#: Every label and rank is less than this in size.
LABELS = 512

# The queries of a group are within this many powers of two, which keeps its grids under 100 steps.
_OCTAVES = 3


@np.errstate(all="ignore")
def labels(q: Array, gain: float, half: Any, m: Any, tail: float) -> Array:
    """Each query's group, which has the query's sign. Groups 0 and ±1 need every key."""
    # No key beyond the cut has more than 1/m of its share of the weight.
    window = np.log(m / (CUT * tail))
    # In these units, the cut of a query of size s is at a distance of (range of keys) / s.
    size = abs(q) * gain * (half / window * 2)
    groups = (np.frexp(np.clip(size, 0.5, 2.0**1000))[1] + _OCTAVES - 1) // _OCTAVES
    return cast(Array, np.where(q < 0, -groups, groups).astype(np.int16))


def ranks(k: Array, greatest: Any, half: Any) -> Array:
    """For each key, minus the greatest label that needs it. Negate the keys for negative labels."""
    exponent = np.frexp(np.maximum((greatest / 2 - k / 2) / half, 2.0**-1010))[1]
    return cast(Array, (-(np.maximum(-exponent + 1, 0) // _OCTAVES) - 1).astype(np.int16))
