"""Where the results of a sum go, and how a grid's totals become them."""

import math
from typing import NamedTuple

from ...softmax._planning.costs import CHANNELS
from ...softmax._planning.splines import AXES
from ..runtime.jit import inline, kernel
from ..simd import View, clip, fma, lane_sum, prefetch, span, spans, zeros
from . import boxes
from .boxes import CENTRE, KEY_CENTRE, REFERENCE, Scores

# Rows of the results are fetched this many queries ahead, as sorted queries visit them at random.
_LOOKAHEAD = 8
# Far below any total that matters, as scores vary by at most 200 on a grid.
_LEAST_DIVISOR = 1e-200


class Results(NamedTuple):
    """Where the rows go, by their ids."""

    output: View  # (n, dv), or with cotangents (n, dv + 2d)
    lse: View  # (n,), or empty if it isn't wanted
    cotangents: View  # (n, dv), or (0, dv) if there are none; see `GradientMoments`


@inline
def prefetch_row(results: Results, queries: View, i: int) -> None:
    row = int(queries[min(i + _LOOKAHEAD, queries.shape[0] - 1), queries.shape[1] - 1])
    prefetch(results.output[row])
    if results.lse.shape[0]:
        prefetch(results.lse[row : row + 1])
    if results.cotangents.shape[0]:
        prefetch(results.cotangents[row])


@inline
def _divisor(totals: View, dv: int) -> float:
    """One query's total weight, or if its `totals` have no channel of ones, their size."""
    if dv < totals.shape[1]:
        return totals[0, dv]
    size = zeros(totals, span(0, CHANNELS))
    for read in range(totals.shape[0]):
        for c in spans(dv, CHANNELS):
            size += abs(totals[read, c])
    return lane_sum(size) + _LEAST_DIVISOR


@inline
def write_means(totals: View, row: int, origins: View, units: View, results: Results) -> None:
    """Divide one query's totals by their `_divisor`.

    The other rows of `totals` are derivatives, which weight each key by (k − origin) / unit.
    """
    output, d, dv = results.output[row], totals.shape[0] - 1, results.cotangents.shape[1]
    factor, ones = 1 / _divisor(totals, dv), min(dv, totals.shape[1] - 1)
    for channel in range(dv):
        output[channel] = factor * totals[0, channel]
    for axis in range(d):
        origin, unit, tk_mean = origins[axis], factor * units[axis], 0.0
        for channel in range(dv):
            moment = origin * output[channel] + unit * totals[1 + axis, channel]
            tk_mean += results.cotangents[row, channel] * moment
        output[dv + axis], output[dv + d + axis] = origin + unit * totals[1 + axis, ones], tk_mean


@kernel(key=lambda *_: None)
def write_rows(
    queries: View,
    totals: View,
    box: View,
    bias: float,
    scores: Scores,
    axes: View,
    log_gain: View,
    results: Results,
) -> None:
    """Write the means, and restore what the grid left out of `lse`.

    `axes` is (3, AXES): the keys' steps, the units for `write_means`, and a spare row.
    `log_gain` is that of `exponential_splines.Spline`.
    """
    key_steps, units, origins, c = axes[0], axes[1], axes[2], span(0, AXES)
    own, last = clip(c, scores.gain.shape[0]), queries.shape[1] - 1
    gain, centre, key_centre = scores.gain[own], box[CENTRE, own], box[KEY_CENTRE, own]
    key_offset, least_gain = key_centre - box[REFERENCE, own], scores.gain.shape[0] * log_gain[0]
    for i in range(queries.shape[0]):
        prefetch_row(results, queries, i)
        row = int(queries[i, last])
        if results.lse.shape[0]:  # always so with cotangents
            slopes = gain * (queries[i, own] - centre)
            theta = slopes * key_steps[c]
            square = theta * theta
            excess = derivative = zeros(axes, c)
            for power in range(log_gain.shape[0] - 1, 0, -1):
                excess = fma(square, excess, log_gain[power])
                derivative = fma(square, derivative, power * log_gain[power])
            origins[c] = key_centre - 2.0 * theta * key_steps[c] * derivative
            base = boxes.score_of(queries[i], box[REFERENCE], scores)
            base += lane_sum(slopes * key_offset - square * excess) - least_gain
            total = _divisor(totals[i], results.cotangents.shape[1])
            results.lse[row] = base + bias + math.log(total)
        write_means(totals[i], row, origins, units, results)
