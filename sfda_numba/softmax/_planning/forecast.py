"""Whether the tree would prune enough keys to pay, where there are too many axes for moments."""

import numpy as np

from ..._core.problems import Array
from .._problem import Score
from .basis import sample
from .costs import Costs

# Each of `_PIVOTS` queries is followed down to a leaf of `_LEAF` queries, against `_KEYS` keys.
_PIVOTS, _LEAF, _KEYS = 4, 256, 512
# A leaf of a sample needs this many queries for its box to be typical.
_LEAST_LEAF = 16
_DEEPEST = 40
# A pair takes over twice as long in the tree as in the dense method.
_MOST_KEPT = 0.4
# The forecast itself takes about a millisecond, which smaller sums wouldn't win back.
_FEWEST_PAIRS = 2 * 10**7


@np.errstate(all="ignore")
def pruning_pays(q: Array, k: Array, bias: Array, score: Score, tail: float, costs: Costs) -> bool:
    """Estimate from samples how many keys a leaf keeps. The inputs may be unchecked."""
    if len(q) * len(k) < _FEWEST_PAIRS:
        return False
    keys, terms, gain = sample(k, _KEYS), sample(bias, _KEYS), score.gains(q.shape[1])
    axes = sample(q, min(len(q), costs.forecast_queries), order="F").T
    leaf = max(_LEAF * axes.shape[1] // len(q), _LEAST_LEAF)
    spread = abs(gain) * np.ptp(keys, axis=0)
    if score.is_gaussian:
        terms -= (gain * (keys - keys[0]) ** 2).sum(axis=1) / 2
    kept = []
    for pivot in sample(q, _PIVOTS):
        low, high = _leaf_box(axes, pivot, spread, leaf)
        centre = (low + high) / 2 - (keys[0] if score.is_gaussian else 0)
        scores = terms + ((keys - keys[0]) * gain * centre).sum(axis=1)
        variations = (abs((keys - keys[scores.argmax()]) * gain) * (high - low) / 2).sum(axis=1)
        kept.append(1 - np.mean(scores + variations < scores.max() + np.log(tail)))
    return bool(np.mean(kept) < _MOST_KEPT)


def _leaf_box(axes: Array, pivot: Array, spread: Array, leaf: int) -> tuple[Array, Array]:
    """The corners of the box of at most `leaf` queries that the tree would give the pivot."""
    for _ in range(_DEEPEST):
        low, high = axes.min(axis=1), axes.max(axis=1)
        axis = ((high - low) * spread).argmax()
        middle = (low[axis] + high[axis]) / 2
        if axes.shape[1] <= leaf or not low[axis] < middle:
            break
        axes = axes.compress((axes[axis] < middle) == (pivot[axis] < middle), axis=1)
    return low, high
