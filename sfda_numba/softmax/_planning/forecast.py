"""Whether the tree would drop enough keys to pay, where there are too many axes for moments."""

import numpy as np

from ..._core.problems import Array
from .basis import sample

# So many queries are followed down to a leaf of this size, and meet a sample of so many keys there.
_PIVOTS, _LEAF, _KEYS = 4, 256, 512
_DEEPEST = 40
# A pair takes over twice as long in the tree as in the dense method.
_MOST_KEPT = 0.4
# The forecast itself takes about a millisecond, which smaller sums wouldn't win back.
_FEWEST_PAIRS = 2 * 10**7


@np.errstate(all="ignore")
def trimming_pays(
    q: Array, k: Array, bias: Array, gain: Array, is_gaussian: bool, tail: float
) -> bool:
    """The values may be bad. Scores are ``Σ gain·q·k + bias``, or their Gaussian kind."""
    if len(q) * len(k) < _FEWEST_PAIRS:
        return False
    keys, terms, axes = sample(k, _KEYS), sample(bias, _KEYS), np.array(q.T, float, order="C")
    spread = abs(gain) * np.ptp(keys, axis=0)
    if is_gaussian:
        terms -= (gain * (keys - keys[0]) ** 2).sum(axis=1) / 2
    kept = []
    for pivot in sample(q, _PIVOTS):
        low, high = _leaf(axes, pivot, spread)
        centre = (low + high) / 2 - (keys[0] if is_gaussian else 0)
        scores = terms + ((keys - keys[0]) * gain * centre).sum(axis=1)
        swings = (abs((keys - keys[scores.argmax()]) * gain) * (high - low) / 2).sum(axis=1)
        kept.append(1 - np.mean(scores + swings < scores.max() + np.log(tail)))
    return bool(np.mean(kept) < _MOST_KEPT)


def _leaf(axes: Array, pivot: Array, spread: Array) -> tuple[Array, Array]:
    """The corners of the box that the tree would give this query."""
    for _ in range(_DEEPEST):
        low, high = axes.min(axis=1), axes.max(axis=1)
        axis = ((high - low) * spread).argmax()
        middle = (low[axis] + high[axis]) / 2
        if axes.shape[1] <= _LEAF or not low[axis] < middle:
            break
        axes = axes.compress((axes[axis] < middle) == (pivot[axis] < middle), axis=1)
    return low, high
