"""Pruning each cell's keys, and choosing where the cell would be split.

Each key's weight, relative to the reference key's, has an upper and a lower bound over the box.
The lightest keys are dropped for as long as their upper bounds add up to a small enough part of the
sum of all lower bounds. The kernels run in the order given, and each needs sums from the last.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import View, atomic_add, shared
from .cells import HUGE, Boxes, Scores, centre_and_half, lead_and_variation, update_max
from .jobs import RESIDENT, Job, Jobs, lane, own_job
from .primitives import LOG2_E, exp2, pack_argmax, unpack_argmax, warp_sum


class PruningLimits(NamedTuple):
    #: (cells,): the fraction of each row's weight that a cell may drop.
    allowances: View
    rounding: float
    #: A factor on sums of lower bounds, for their single precision.
    margin: float


class Maxima(NamedTuple):
    """Each has an entry for each cell, which starts as -inf."""

    #: The greatest lead, and the greatest lower bound other than the reference's.
    max_lead: View
    runner_up: View
    #: The greatest size of a kept key's lead, and its greatest variation.
    spread: View
    variation: View


class Totals(NamedTuple):
    """Each has an entry for each cell, which starts as 0."""

    #: The lower bounds other than the reference's.
    others: View
    kept: View
    #: The keys that would matter to a query at the centre.
    near: View
    #: The fraction of the allowance that is dropped.
    spent: View
    #: The axis along which scores vary most, and the queries in its lower half.
    axis: View
    below: View


@device
def _add_to(totals: View, cell: int, x: float) -> None:
    total = warp_sum(x)
    if lane() == 0:
        atomic_add(totals, cell, total)


@device
def _weight(log: float) -> Any:
    return exp2(np.float32(LOG2_E * log))


@kernel(WARP, RESIDENT)
def find_reference(
    jobs: Jobs, keys: View, extents: View, scores: Scores, before: View, after: View
) -> None:
    """One round of an argmax: the key with the greatest lead over the last round's best."""
    job, best = own_job(jobs), -math.inf
    reference = keys[job.rows[unpack_argmax(before[job.cell])]]
    for j in rolled(job.first + lane(), job.last, WARP):
        lead, _ = lead_and_variation(keys[job.rows[j]], extents[job.cell], reference, scores, 0.0)
        if lead >= 0:
            best = max(best, pack_argmax(abs(min(lead, HUGE)), j))
    update_max(after, job.cell, best)


@kernel(WARP, RESIDENT)
def bound(
    jobs: Jobs,
    keys: View,
    scores: Scores,
    limits: PruningLimits,
    argmaxes: View,
    boxes: Boxes,
    bounds: View,
    maxima: Maxima,
    totals: Totals,
) -> None:
    """Make the best key the reference, and put each key's lead and variation in `bounds`."""
    job = own_job(jobs)
    chosen, extent = unpack_argmax(argmaxes[job.cell]), boxes.extents[job.cell]
    reference = keys[job.rows[chosen]]
    if job.first == 0:
        for axis in rolled(lane(), keys.shape[1], WARP):
            boxes.references[job.cell, axis] = reference[axis]

    max_lead, runner_up, others = -math.inf, -math.inf, 0.0
    for j in rolled(job.first + lane(), job.last, WARP):
        lead, variation = lead_and_variation(
            keys[job.rows[j]], extent, reference, scores, limits.rounding
        )
        bounds[0, job.offset + j], bounds[1, job.offset + j] = lead, variation
        max_lead = max(max_lead, lead)
        if j != chosen:
            # The clamp keeps every other lower bound at or below the reference's weight of 1.
            lower = min(lead - variation, 0.0)
            runner_up, others = max(runner_up, lower), others + _weight(lower)
    update_max(maxima.max_lead, job.cell, max_lead)
    update_max(maxima.runner_up, job.cell, runner_up)
    _add_to(totals.others, job.cell, others)


@device
def _log_unit(
    cell: int, skips_own: bool, limits: PruningLimits, maxima: Maxima, totals: Totals
) -> float:
    """The log of the weight that may be dropped. With `skips_own`, the reference can't count."""
    least = math.log(totals.others[cell] + (0.0 if skips_own else 1.0))
    return max(least, maxima.runner_up[cell]) + math.log(limits.margin * limits.allowances[cell])


@device
def _bin_width(job: Job, bins: int) -> float:
    """In log weight. The lowest bin is below 1/(m + 1), so it can always be dropped."""
    return math.log(job.rows.shape[0] + 1.0) / bins


@device
def _bin_of(log: float, width: float, bins: int) -> int:
    """The bin of this log weight, or `bins` if it is too heavy for any."""
    return int(max(log / width + (bins + 1), 0.0)) if log < -width else bins


@kernel(WARP, RESIDENT)
def fill_histograms(
    jobs: Jobs,
    skips_own: bool,
    limits: PruningLimits,
    bounds: View,
    maxima: Maxima,
    totals: Totals,
    histograms: View,
) -> None:
    """Sum the upper bounds in each bin. Shared memory holds a float64 for each bin and lane."""
    job, bins = own_job(jobs), histograms.shape[1]
    unit = _log_unit(job.cell, skips_own, limits, maxima, totals)
    width = _bin_width(job, bins)
    own = shared(np.float64, (bins, WARP), 0).T[lane()]
    for index in rolled(bins):
        own[index] = 0.0
    for j in rolled(job.offset + job.first + lane(), job.offset + job.last, WARP):
        upper = bounds[0, j] + bounds[1, j] - unit
        index = _bin_of(upper, width, bins)
        if index < bins:
            own[index] += _weight(upper)
    for index in rolled(bins):
        _add_to(histograms[job.cell], index, own[index])


@kernel(WARP, RESIDENT)
def keep(
    jobs: Jobs,
    skips_own: bool,
    limits: PruningLimits,
    bounds: View,
    maxima: Maxima,
    totals: Totals,
    histograms: View,
    flags: View,
) -> None:
    """Drop the lowest bins while the allowance lasts, and flag the other keys."""
    job, bins = own_job(jobs), histograms.shape[1]
    unit = _log_unit(job.cell, skips_own, limits, maxima, totals)
    width = _bin_width(job, bins)
    cut, spent = 0, histograms[job.cell, 0]
    while cut + 1 < bins and spent + histograms[job.cell, cut + 1] <= 1:
        cut, spent = cut + 1, spent + histograms[job.cell, cut + 1]

    kept, near, spread, widest = 0.0, 0.0, 0.0, 0.0
    for j in rolled(job.offset + job.first + lane(), job.offset + job.last, WARP):
        lead, variation = bounds[0, j], bounds[1, j]
        flags[j] = is_kept = _bin_of(lead + variation - unit, width, bins) > cut
        if is_kept:
            kept, near = kept + 1, near + (lead - unit >= (cut - bins) * width)
            spread, widest = max(spread, abs(lead)), max(widest, variation)
    totals.spent[job.cell] = spent
    _add_to(totals.kept, job.cell, kept)
    _add_to(totals.near, job.cell, near)
    update_max(maxima.spread, job.cell, spread)
    update_max(maxima.variation, job.cell, widest)


@kernel(WARP, RESIDENT)
def bisect(
    jobs: Jobs,
    queries: View,
    gain: View,
    extents: View,
    key_extents: View,
    splits_by_rank: bool,
    totals: Totals,
    flags: View,
) -> None:
    """Flag the queries below a pivot: the box's centre, or else the middle query of the list."""
    job, chosen, widest = own_job(jobs), 0, -1.0
    extent = extents[job.cell]
    for axis in rolled(gain.shape[0]):
        width = gain[axis] * centre_and_half(extent, axis)[1]
        width *= centre_and_half(key_extents[job.cell], axis)[1]
        if width > widest:
            chosen, widest = axis, width
    middle = queries[job.rows[job.rows.shape[0] >> 1], chosen]
    pivot, below = middle if splits_by_rank else centre_and_half(extent, chosen)[0], 0.0
    for i in rolled(job.first + lane(), job.last, WARP):
        flags[job.offset + i] = is_below = queries[job.rows[i], chosen] < pivot
        below += is_below
    totals.axis[job.cell] = chosen
    _add_to(totals.below, job.cell, below)
