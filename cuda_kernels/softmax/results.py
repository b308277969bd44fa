"""Turning what was read from a grid into results, and flagging the rows where that isn't safe."""

import math
from typing import NamedTuple

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import View, atomic_add
from .cells import Boxes, Scores, centre_and_half, score_of
from .jobs import RESIDENT, Job, Jobs, lane, own_job
from .splines import Lattices
from .transform import deconvolution


class Points(NamedTuple):
    queries: View  # (n, d + 1)
    keys: View  # (m, d + 1)
    #: (m, channels): the values, a column of ones and zeros.
    values: View
    #: (n, dv), or (0, dv) if there are none.
    cotangents: View


class Results(NamedTuple):
    output: View  # (n, dv), or with cotangents (n, dv + 2d); see `GradientMoments`
    lse: View  # (n,)


class Failures(NamedTuple):
    flags: View  # (entries,)
    counts: View  # (cells,)


@device
def _write_values(totals: View, row: int, points: Points, results: Results) -> None:
    """Divide one query's totals by their channel of ones."""
    dv = points.cotangents.shape[1]
    for channel in rolled(dv):
        results.output[row, channel] = totals[0, channel] / totals[0, dv]


@device
def _write_axis(
    totals: View, row: int, axis: int, origin: float, unit: float, points: Points, results: Results
) -> None:
    """One axis's gradient moments. The grid's derivative weights a key by (k − origin) / unit."""
    output, d, dv = results.output[row], totals.shape[0] - 1, points.cotangents.shape[1]
    unit, tk_mean = unit / totals[0, dv], 0.0
    for channel in rolled(dv):
        moment = origin * output[channel] + unit * totals[1 + axis, channel]
        tk_mean += points.cotangents[row, channel] * moment
    output[dv + axis], output[dv + d + axis] = origin + unit * totals[1 + axis, dv], tk_mean


@device
def _remove_own(
    row: int, bias: float, log_total: float, scores: Scores, points: Points, results: Results
) -> float:
    """Take any key that a query skips out of its means, and return that key's share of the weight.

    `log_total` is relative to `bias`.
    """
    if not scores.skips_own:
        return 0.0
    key, values, output = points.keys[row], points.values[row], results.output[row]
    d = scores.gain.shape[0]
    dv = points.cotangents.shape[1]
    has_cotangents = points.cotangents.shape[0] > 0
    share = math.exp(key[d] - bias + score_of(points.queries[row], key, scores) - log_total)
    factor, d_prob = 1 / (1 - share), 0.0
    for channel in rolled(dv):
        output[channel] = factor * (output[channel] - share * values[channel])
        d_prob += points.cotangents[row, channel] * values[channel] if has_cotangents else 0.0
    for axis in rolled(d if has_cotangents else 0):
        output[dv + axis] = factor * (output[dv + axis] - share * key[axis])
        output[dv + d + axis] = factor * (output[dv + d + axis] - share * d_prob * key[axis])
    return share


@device
def _flag_failure(job: Job, i: int, is_safe: bool, failures: Failures) -> None:
    failures.flags[job.offset + i] = not is_safe
    if not is_safe:
        atomic_add(failures.counts, job.cell, 1)


@kernel(WARP, RESIDENT // 2)
def from_moments(
    jobs: Jobs,
    totals: View,
    boxes: Boxes,
    key_nodes: Lattices,
    steps: View,
    scores: Scores,
    greatest_share: float,
    points: Points,
    results: Results,
    failures: Failures,
) -> None:
    """Write the means, and restore what the grids left out of `lse`.

    `steps` is (2, cells, d): the keys' steps, and the units for `_write_axis`.
    """
    job, d, order = own_job(jobs), scores.gain.shape[0], key_nodes.pieces.shape[1]
    extent, reference = boxes.extents[job.cell], boxes.references[job.cell]
    for i in rolled(job.first + lane(), job.last, WARP):
        row, own = job.rows[i], totals[job.offset + i]
        query, total = points.queries[row], own[0, points.cotangents.shape[1]]
        _write_values(own, row, points, results)
        base = score_of(query, reference, scores)
        for axis in rolled(d):
            slope = scores.gain[axis] * (query[axis] - centre_and_half(extent, axis)[0])
            centre, half_step = key_nodes.centres[job.cell, axis], 0.5 * steps[0, job.cell, axis]
            factor, shift = deconvolution(slope * half_step, order)
            base, total = base + slope * (centre - reference[axis]), total / factor
            if totals.shape[1] > 1:
                origin, unit = centre - half_step * shift, steps[1, job.cell, axis]
                _write_axis(own, row, axis, origin, unit, points, results)
        log_total = base + math.log(total)
        share = _remove_own(row, reference[d], log_total, scores, points, results)
        results.lse[row] = reference[d] + (log_total + math.log1p(-share))
        _flag_failure(job, i, share <= greatest_share, failures)


@kernel(WARP, RESIDENT // 2)
def from_convolution(
    jobs: Jobs,
    totals: View,
    nodes: Lattices,
    bias: float,
    scores: Scores,
    least: float,
    points: Points,
    results: Results,
    failures: Failures,
) -> None:
    """A row is safe if its density, without any key that it skips, is at least `least`."""
    job = own_job(jobs)
    for i in rolled(job.first + lane(), job.last, WARP):
        row, own = job.rows[i], totals[job.offset + i]
        _write_values(own, row, points, results)
        for axis in rolled(totals.shape[1] - 1):
            unit = nodes.densities[job.cell, axis] / scores.gain[axis]
            _write_axis(own, row, axis, points.queries[row, axis], unit, points, results)
        density = own[0, points.cotangents.shape[1]]
        density *= 1 - _remove_own(row, bias, math.log(density), scores, points, results)
        results.lse[row] = bias + math.log(density)
        _flag_failure(job, i, density >= least, failures)
