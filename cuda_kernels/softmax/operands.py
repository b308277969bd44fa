"""Staging what the tree's leaves read, as (packets, entries, PACKET), padded with zeros."""

from ..control import rolled
from ..jit import WARP, device, kernel
from ..views import PACKET, View
from .cells import Boxes, Scores, centre_and_half, lead_and_variation
from .jobs import RESIDENT, Jobs, lane, own_job
from .primitives import LOG2_E


@device
def _finish_row(target: View, entry: int, columns: int) -> None:
    for column in rolled(columns, target.shape[0] * PACKET):
        target[column // PACKET, entry, column % PACKET] = 0.0


@kernel(WARP, RESIDENT)
def gather(jobs: Jobs, source: View, target: View) -> None:
    """The listed rows as they are."""
    job = own_job(jobs)
    for i in rolled(job.first + lane(), job.last, WARP):
        row, entry = source[job.rows[i]], job.offset + i
        for column in rolled(source.shape[1]):
            target[column // PACKET, entry, column % PACKET] = row[column]
        _finish_row(target, entry, source.shape[1])


@kernel(WARP, RESIDENT)
def localize_queries(jobs: Jobs, queries: View, boxes: Boxes, target: View) -> None:
    """Scaled into [-1, 1] in their box, so that neither factor can leave the range of float32."""
    job, d = own_job(jobs), boxes.extents.shape[2]
    extent = boxes.extents[job.cell]
    for i in rolled(job.first + lane(), job.last, WARP):
        query, entry = queries[job.rows[i]], job.offset + i
        for axis in rolled(d):
            centre, half = centre_and_half(extent, axis)
            x = (query[axis] - centre) / half if half > 1e-300 else 0.0
            target[axis // PACKET, entry, axis % PACKET] = x
        target[d // PACKET, entry, d % PACKET] = 1.0
        _finish_row(target, entry, d + 1)


@kernel(WARP, RESIDENT)
def localize_keys(jobs: Jobs, keys: View, boxes: Boxes, scores: Scores, target: View) -> None:
    """Their products with those queries are the leads over the reference, in base 2."""
    job, d = own_job(jobs), scores.gain.shape[0]
    extent, reference = boxes.extents[job.cell], boxes.references[job.cell]
    for j in rolled(job.first + lane(), job.last, WARP):
        key, entry = keys[job.rows[j]], job.offset + j
        for axis in rolled(d):
            scaled_gap = (key[axis] - reference[axis]) * scores.gain[axis]
            half = centre_and_half(extent, axis)[1]
            target[axis // PACKET, entry, axis % PACKET] = LOG2_E * half * scaled_gap
        lead, _ = lead_and_variation(key, extent, reference, scores, 0.0)
        target[d // PACKET, entry, d % PACKET] = LOG2_E * lead
        _finish_row(target, entry, d + 1)
