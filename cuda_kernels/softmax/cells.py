"""The boxes of cells, and the form that scores take in them.

Around a box's centre c and a reference key r, both kinds of score are

    score(q, k) = score(q, r) + Σ gain·(q − c)·(k − r) + lead(k)

so `lead(k)` is the lead of k over r at the centre.

An extent is (2, d): the negated lower corner and the upper one, so that atomic maxima find both.
"""

import math
from typing import NamedTuple

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import View
from .jobs import RESIDENT, Jobs, lane, own_job
from .primitives import atomic_max, warp_max

#: The largest lead that counts in full, so that sums with it stay finite.
HUGE = 1e308


class Scores(NamedTuple):
    """``Σ gain·q·k + bias``, or if `is_gaussian`, ``bias − Σ gain·(q − k)²/2``."""

    gain: View
    is_gaussian: bool
    #: Whether each query ignores the key that has its row.
    skips_own: bool


class Boxes(NamedTuple):
    #: (cells, 2, d): those of the queries.
    extents: View
    #: (cells, d + 1)
    references: View


@device
def centre_and_half(extent: View, axis: int) -> tuple[float, float]:
    low, high = -extent[0, axis], extent[1, axis]
    centre = 0.5 * low + 0.5 * high
    return centre, max(high - centre, centre - low)


@device
def score_of(query: View, key: View, scores: Scores) -> float:
    """A score without its bias."""
    total = 0.0
    for axis in rolled(scores.gain.shape[0]):
        x, y = query[axis], key[axis]
        total += scores.gain[axis] * (-0.5 * (x - y) * (x - y) if scores.is_gaussian else x * y)
    return total


@device
def lead_and_variation(
    key: View, extent: View, reference: View, scores: Scores, rounding: float
) -> tuple[float, float]:
    """A key's lead, and a bound on its change within the box, given the `rounding` per axis."""
    d = scores.gain.shape[0]
    lead = key[d] - reference[d]
    variation = rounding * min(abs(lead), HUGE)
    for axis in rolled(d):
        centre, half = centre_and_half(extent, axis)
        gap = key[axis] - reference[axis]
        slope = centre - reference[axis] if scores.is_gaussian else centre
        scaled_gap = gap * scores.gain[axis]
        lead += scaled_gap * (slope - 0.5 * gap if scores.is_gaussian else slope)
        variation += abs(scaled_gap) * (half + rounding * d * (abs(slope) + half))
    return lead, variation


@device
def update_max(maxima: View, index: int, x: float) -> None:
    """Raise an entry to the greatest `x` in the warp."""
    greatest = warp_max(x)
    if lane() == 0:
        atomic_max(maxima, index, greatest)


@kernel(WARP, RESIDENT)
def enclose(jobs: Jobs, points: View, flags: View, extents: View) -> None:
    """Widen each cell's extent to hold its points: the flagged ones, unless there are no flags."""
    job = own_job(jobs)
    for axis in rolled(extents.shape[2]):
        low, high = math.inf, -math.inf
        for i in rolled(job.first + lane(), job.last, WARP):
            if flags.shape[0] == 0 or flags[job.offset + i]:
                x = points[job.rows[i], axis]
                low, high = min(low, x), max(high, x)
        update_max(extents[job.cell, 0], axis, -low)
        update_max(extents[job.cell, 1], axis, high)
