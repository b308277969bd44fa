"""Surveying cells: which keys can matter to each, and where it would be split.

Each key's weight, beside the reference's, has an upper and a lower bound over the box. The lightest
keys are dropped for as long as their upper bounds add up to a small enough part of the sum of all
lower bounds. The kernels run in the order given here, and each needs sums from the one before.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import View, atomic_add, shared
from .cells import HUGE, Boxes, Scores, centre_and_half, lead_and_swing, raise_to
from .jobs import RESIDENT, Job, Jobs, lane, own_job
from .primitives import LOG2_E, ballot, exp2, warp_sum, winner


class Rules(NamedTuple):
    #: (cells,): the fraction of each row's weight that a cell may drop.
    allowances: View
    rounding: float
    #: A factor on sums of lower bounds, for their single precision.
    margin: float


class Maxima(NamedTuple):
    """Each has an entry for each cell, which starts as -inf."""

    #: The greatest lead, and the greatest lower bound other than the reference's.
    top: View
    runner_up: View
    #: The greatest size of a kept key's lead, and its greatest swing.
    spread: View
    swing: View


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
def elect(jobs: Jobs, keys: View, extents: View, scores: Scores, before: View, after: View) -> None:
    """Find the key that leads most over the winner of the ballots before."""
    job, best = own_job(jobs), -math.inf
    reference = keys[job.rows[winner(before[job.cell])]]
    for j in rolled(job.first + lane(), job.last, WARP):
        lead, _ = lead_and_swing(keys[job.rows[j]], extents[job.cell], reference, scores, 0.0)
        if lead >= 0:
            best = max(best, ballot(abs(min(lead, HUGE)), j))
    raise_to(after, job.cell, best)


@kernel(WARP, RESIDENT)
def bound(
    jobs: Jobs,
    keys: View,
    scores: Scores,
    rules: Rules,
    ballots: View,
    boxes: Boxes,
    bounds: View,
    maxima: Maxima,
    totals: Totals,
) -> None:
    """Make the winner the reference, and put each key's lead and swing in `bounds`."""
    job = own_job(jobs)
    chosen, extent = winner(ballots[job.cell]), boxes.extents[job.cell]
    reference = keys[job.rows[chosen]]
    if job.first == 0:
        for axis in rolled(lane(), keys.shape[1], WARP):
            boxes.references[job.cell, axis] = reference[axis]

    top, runner_up, others = -math.inf, -math.inf, 0.0
    for j in rolled(job.first + lane(), job.last, WARP):
        lead, swing = lead_and_swing(keys[job.rows[j]], extent, reference, scores, rules.rounding)
        bounds[0, job.offset + j], bounds[1, job.offset + j] = lead, swing
        top = max(top, lead)
        if j != chosen:
            # Held down like this, no other bound is above the reference's, which is 1.
            lower = min(lead - swing, 0.0)
            runner_up, others = max(runner_up, lower), others + _weight(lower)
    raise_to(maxima.top, job.cell, top)
    raise_to(maxima.runner_up, job.cell, runner_up)
    _add_to(totals.others, job.cell, others)


@device
def _log_unit(cell: int, skips_own: bool, rules: Rules, maxima: Maxima, totals: Totals) -> float:
    """The weight that may be dropped. A query may skip the key with the greatest lower bound."""
    least = math.log(totals.others[cell] + (0.0 if skips_own else 1.0))
    return max(least, maxima.runner_up[cell]) + math.log(rules.margin * rules.allowances[cell])


@device
def _rung(job: Job, levels: int) -> float:
    """The gap between the levels of a cut. The lowest is at 1/(m + 1), and is always safe."""
    return math.log(job.rows.shape[0] + 1.0) / levels


@device
def _level(log: float, rung: float, levels: int) -> int:
    """The lowest cut that would drop this weight, or `levels` if none would."""
    return int(max(log / rung + (levels + 1), 0.0)) if log < -rung else levels


@kernel(WARP, RESIDENT)
def tally(
    jobs: Jobs,
    skips_own: bool,
    rules: Rules,
    bounds: View,
    maxima: Maxima,
    totals: Totals,
    histograms: View,
) -> None:
    """Sum the upper bounds by level. Shared memory holds a float64 for each level and lane."""
    job, levels = own_job(jobs), histograms.shape[1]
    unit, rung = _log_unit(job.cell, skips_own, rules, maxima, totals), _rung(job, levels)
    own = shared(np.float64, (levels, WARP), 0).T[lane()]
    for level in rolled(levels):
        own[level] = 0.0
    for j in rolled(job.offset + job.first + lane(), job.offset + job.last, WARP):
        upper = bounds[0, j] + bounds[1, j] - unit
        level = _level(upper, rung, levels)
        if level < levels:
            own[level] += _weight(upper)
    for level in rolled(levels):
        _add_to(histograms[job.cell], level, own[level])


@kernel(WARP, RESIDENT)
def keep(
    jobs: Jobs,
    skips_own: bool,
    rules: Rules,
    bounds: View,
    maxima: Maxima,
    totals: Totals,
    histograms: View,
    flags: View,
) -> None:
    """Flag the keys above the highest cut that is within the allowance."""
    job, levels = own_job(jobs), histograms.shape[1]
    unit, rung = _log_unit(job.cell, skips_own, rules, maxima, totals), _rung(job, levels)
    cut, spent = 0, histograms[job.cell, 0]
    while cut + 1 < levels and spent + histograms[job.cell, cut + 1] <= 1:
        cut, spent = cut + 1, spent + histograms[job.cell, cut + 1]

    kept, near, spread, widest = 0.0, 0.0, 0.0, 0.0
    for j in rolled(job.offset + job.first + lane(), job.offset + job.last, WARP):
        lead, swing = bounds[0, j], bounds[1, j]
        flags[j] = is_kept = _level(lead + swing - unit, rung, levels) > cut
        if is_kept:
            kept, near = kept + 1, near + (lead - unit >= (cut - levels) * rung)
            spread, widest = max(spread, abs(lead)), max(widest, swing)
    totals.spent[job.cell] = spent
    _add_to(totals.kept, job.cell, kept)
    _add_to(totals.near, job.cell, near)
    raise_to(maxima.spread, job.cell, spread)
    raise_to(maxima.swing, job.cell, widest)


@kernel(WARP, RESIDENT)
def bisect(
    jobs: Jobs,
    queries: View,
    gain: View,
    extents: View,
    key_extents: View,
    is_by_rank: bool,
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
    pivot, below = middle if is_by_rank else centre_and_half(extent, chosen)[0], 0.0
    for i in rolled(job.first + lane(), job.last, WARP):
        flags[job.offset + i] = is_below = queries[job.rows[i], chosen] < pivot
        below += is_below
    totals.axis[job.cell] = chosen
    _add_to(totals.below, job.cell, below)
