"""Launching the two methods. States are (N, HV, d, dv); an absent initial one has no columns."""

import functools

import numpy as np

from ..._core.problems import Array
from ..._cuda.delta import chunk, scan
from ..._cuda.delta.chunk import Call, Cut
from ..._cuda.delta.mode import Mode, Turn
from ..._cuda.delta.record import Record
from ..._cuda.delta.recurrent import recurrent
from ..._cuda.delta.sequences import WHOLE
from ..._cuda.jit import WARP, Static
from ..._cuda.tiles import TILE
from ..arrays import xp
from . import plan
from .operands import Operands, absent, packed_like

_NO_IDENTITY = 2**30


def by_tokens(operands: Operands, output: Array, initial: Array, final: Array) -> None:
    number, heads, d, dv = final.shape
    mode = operands.mode
    mode = mode._replace(
        tokens=1, compensates=not mode.is_half, turn=Turn.NONE, has_head_decay=False
    )
    mode = mode._replace(slabs=plan.recurrent_slabs(mode, d))
    warps = -(-plan.tiles_in(d) // mode.slabs)
    grid = number * heads * plan.tiles_in(dv), warps * WARP, warps * mode.tile_bytes // TILE
    tokens, *rows = operands.with_others(operands.v, output)
    states = packed_like(tokens.q, initial, final)
    recurrent[grid](Static(mode), operands.sequences, tokens, *rows, *states)


def chunk_mode(mode: Mode, d: int, is_reverse: bool) -> Mode:
    """In double precision, one rounding for each chunk is too little to need compensation."""
    slabs, compensates = plan.chunk_slabs(d), mode.precision == "single"
    return mode._replace(
        slabs=slabs, compensates=compensates, is_reverse=is_reverse, turn=Turn.NONE
    )


@functools.cache
def _no_record() -> Record:
    return Record(absent(4, np.uint8), absent(3, np.uint8))


def by_chunks(
    operands: Operands,
    values: Array,
    output: Array,
    initial: Array,
    final: Array,
    record: Record | None = None,
    is_reverse: bool = False,
) -> None:
    """If the card has room, summarise pieces of the sequences, scan them, and run them at once."""
    (number, heads, d, dv), (batch, length) = final.shape, values.shape[:2]
    mode, sequences = chunk_mode(operands.mode, d, is_reverse), operands.sequences
    exact = Mode("double", mode.is_complex, is_reverse=is_reverse)
    shift = plan.piece_shift(mode, final.shape, batch * length, operands.longest)
    chunks = max(1, plan.tiles_in(min(operands.longest, 1 << shift)))

    def run(
        output: Array, initial: Array, final: Array, identity: int, kept: Record | None
    ) -> None:
        states, columns = len(final) * heads, final.shape[3]
        consumers = plan.consumers(mode, states, columns)
        jobs = states * -(-plan.tiles_in(columns) // consumers)
        size = chunk.BUFFERS * mode.factor_bytes
        producers = plan.sharing_warps(size, min(mode.warps - consumers, chunks))
        room = mode.slabs * mode.error_bytes
        errors = xp.empty((jobs, consumers, room), np.uint8) if room else absent(3, np.uint8)
        tokens, given, results = operands.with_others(values, output)
        first, last = packed_like(tokens.q, initial, final)
        cut = Cut(shift, consumers, producers, identity)
        call = Call(
            sequences, tokens, given, results, first, last, cut, kept or _no_record(), errors
        )
        grid = jobs, WARP * (consumers + producers), producers * size
        static = Static(mode._replace(records=bool(kept)))
        plan.launch_with_rooms(chunk.KERNELS[mode.warps], *grid, static, call)

    if shift == WHOLE:
        return run(output, initial, final, _NO_IDENTITY, record)
    pieces = plan.slots(sequences, batch, shift), heads, d
    summaries, starts = (xp.empty((*pieces, size), final.dtype) for size in (dv + d, dv))
    run(output[..., :0], summaries[..., :0], summaries, dv, None)
    grid = number * heads * plan.tiles_in(dv), WARP * scan.WARPS, plan.scan_bytes(exact, d)
    scan.scan_summaries[grid](Static(exact), sequences, shift, summaries, initial, starts, final)
    return run(output, starts, starts[:, :, :0], _NO_IDENTITY, record)
