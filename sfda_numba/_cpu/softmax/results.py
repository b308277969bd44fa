"""Where the results of a sum go, and how a grid's totals become them."""

import math
from typing import NamedTuple

from ...softmax._planning.splines import AXES
from ..runtime.jit import inline, kernel
from ..simd import View, clip, lane_sum, polynomial, prefetch, span
from . import boxes
from .boxes import CENTRE, KEY_CENTRE, REFERENCE, Scores

# Rows of the results are fetched this many queries ahead, as sorted queries visit them at random.
_LOOKAHEAD = 8
# The series of sinh(x)/x, and of its derivative over x, in x², to double precision for the
# |x| ≤ 1.5 that a step allows.
_SINHC = tuple(1 / math.factorial(2 * n + 1) for n in range(11))
_SINHC_DERIVATIVE = tuple((2 * n + 2) / math.factorial(2 * n + 3) for n in range(11))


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
def write_means(totals: View, row: int, origins: View, units: View, results: Results) -> None:
    """Divide one query's totals by their channel of ones.

    The other rows of `totals` are derivatives, which weight each key by (k − origin) / unit.
    """
    output, d, dv = results.output[row], totals.shape[0] - 1, results.cotangents.shape[1]
    factor = 1 / totals[0, dv]
    for channel in range(dv):
        output[channel] = factor * totals[0, channel]
    for axis in range(d):
        origin, unit, tk_mean = origins[axis], factor * units[axis], 0.0
        for channel in range(dv):
            moment = origin * output[channel] + unit * totals[1 + axis, channel]
            tk_mean += results.cotangents[row, channel] * moment
        output[dv + axis], output[dv + d + axis] = origin + unit * totals[1 + axis, dv], tk_mean


@kernel(key=lambda *_: None)
def write_rows(
    queries: View,
    totals: View,
    box: View,
    bias: float,
    scores: Scores,
    axes: View,
    order: int,
    results: Results,
) -> None:
    """Write the means, and restore what the grid left out of `lse`.

    `axes` is (4, AXES): the keys' steps, the units for `write_means`, and two spare rows.
    """
    key_steps, units, origins, deconvolutions, c = axes[0], axes[1], axes[2], axes[3], span(0, AXES)
    own, last = clip(c, scores.gain.shape[0]), queries.shape[1] - 1
    gain, centre, key_centre = scores.gain[own], box[CENTRE, own], box[KEY_CENTRE, own]
    key_offset = key_centre - box[REFERENCE, own]
    for i in range(queries.shape[0]):
        prefetch_row(results, queries, i)
        row = int(queries[i, last])
        if results.lse.shape[0]:  # always so with cotangents
            slopes = gain * (queries[i, own] - centre)
            x = 0.5 * slopes * key_steps[c]
            deconvolutions[c] = deconvolution = polynomial(x * x, _SINHC)
            shift = x * polynomial(x * x, _SINHC_DERIVATIVE) / deconvolution
            origins[c] = key_centre - 0.5 * order * key_steps[c] * shift
            base = boxes.score_of(queries[i], box[REFERENCE], scores)
            base += lane_sum(slopes * key_offset)
            product = deconvolutions[0] * deconvolutions[1] * deconvolutions[2] * deconvolutions[3]
            total = totals[i, 0, results.cotangents.shape[1]]
            results.lse[row] = base + bias + math.log(total / product**order)
        write_means(totals[i], row, origins, units, results)
