"""The interpreter. Blocks run one at a time, and so do their warps from barrier to barrier."""

import hashlib
from pathlib import Path

import numba
import numpy as np

from . import bytecode as b
from .accesses import access
from .arithmetic import compute
from .bytecode import WARP, KernelError, Op
from .collectives import ballot, multiply, shuffle, transpose, vote
from .primitives import OPTIONS, compiled, count_ones, inlined, leading_zeros

MOST_WARPS, MOST_SHARED = 32, 1 << 18
_EVERY_LANE = (1 << WARP) - 1

_SCALARS = """
    threads shared shared_bytes granule local local_bytes most_instructions
    block warp lane pc address rival time block_time barrier_time instructions products
"""
STATE = np.dtype(
    [
        *((name, np.int64) for name in _SCALARS.split()),
        *((name, np.int64, MOST_WARPS) for name in ("alive", "warp_times")),
        ("pcs", np.int64, (MOST_WARPS, WARP)),
        ("exchange", np.int64, WARP),
        *((name, np.float64, (16, 16)) for name in ("left", "right", "total")),
        *((name, np.int64, MOST_SHARED) for name in ("writes", "reads")),
    ],
    align=True,
)


@inlined
def _fill(row, lanes, value):
    for lane in range(WARP):
        if lanes >> lane & 1:
            row[lane] = value


@inlined
def _lanes_at(pcs, pc):
    lanes = 0
    for lane in range(WARP):
        lanes |= np.int64(pcs[lane] == pc) << lane
    return lanes


@inlined
def _earliest(pcs, lanes):
    pc = 1 << 62
    for lane in range(WARP):
        if lanes >> lane & 1:
            pc = min(pc, pcs[lane])
    return pc


@inlined
def _any_lane(lanes):
    return 63 - leading_zeros(lanes)


@inlined
def _members(instruction, registers, active):
    """The lanes that a collective instruction waits for."""
    if instruction.op >= Op.MOVMATRIX:
        return _EVERY_LANE
    members = 0
    for lane in range(WARP):
        if active >> lane & 1:
            members |= registers[instruction.operands[0], lane]
    if active & ~members:
        raise KernelError("a lane isn't in the mask of its own collective instruction")
    return members


@inlined
def _collective(state, instruction, registers, active):
    op = instruction.op
    if op == Op.SYNCWARP:
        state.time += 1
        state.warp_times[state.warp] = state.time
    elif op == Op.SHFL:
        shuffle(state, instruction, registers, active)
    elif op == Op.VOTE:
        vote(instruction, registers, active)
    elif active != _EVERY_LANE:
        raise KernelError("a matrix instruction needs all 32 lanes, but some have exited")
    elif op == Op.MOVMATRIX:
        transpose(state, instruction, registers)
    else:
        state.products += 1
        multiply(state, instruction, registers)


@compiled
def _run_warp(state, code, registers, allocations):
    """Until it exits or reaches a barrier. The lanes that are furthest behind go first."""
    pcs, alive, waiting = state.pcs[state.warp], state.alive[state.warp], 0
    while alive:
        if waiting == alive:
            raise KernelError("deadlock: lanes of a warp wait for others that never arrive")
        pc = _earliest(pcs, alive & ~waiting)
        here = _lanes_at(pcs, pc) & alive
        waiting &= ~here
        meeting = _earliest(pcs, alive & ~waiting & ~here)
        while pc < meeting:
            instruction, active = code[pc], here
            op = instruction.op
            if instruction.guard:
                active &= ballot(registers[instruction.guard]) ^ -np.int64(instruction.unless)
            state.pc, state.lane = pc, _any_lane(active)
            state.instructions += 1
            if not active:
                pass
            elif op < Op.LD:
                compute(instruction, registers, active)
            elif op <= Op.ATOM:
                access(state, instruction, registers, active, allocations)
            elif op == Op.BRA:
                if state.instructions > state.most_instructions:
                    raise KernelError("too many instructions; is this loop endless?")
                if active == here:
                    pc = instruction.offset
                    continue
                _fill(pcs, active, instruction.offset)
                here, meeting = here & ~active, 0
            elif op == Op.EXIT:
                alive, waiting, meeting = alive & ~active, 0, 0
            elif _members(instruction, registers, active) & alive & ~active:
                # Lanes that came earlier and wait here are picked up with these.
                if not _lanes_at(pcs, pc) & waiting:
                    waiting |= active
                _fill(pcs, active, pc)
                here, meeting = here & ~active, 0
            elif op == Op.BARRIER:
                _fill(pcs, alive, pc)
                state.alive[state.warp] = alive
                return
            else:
                _collective(state, instruction, registers, active)
            pc += 1
        _fill(pcs, here, pc)
    state.alive[state.warp] = 0


@compiled
def _release(state, code, registers):
    """Let every warp past its barrier, and say whether there was any."""
    threads, ayes, barrier = 0, 0, -1
    for warp in range(len(registers)):
        alive = state.alive[warp]
        if alive:
            state.warp, state.lane = warp, _any_lane(alive)
            state.pc = state.pcs[warp, state.lane]
            operands = code[state.pc].operands
            if threads and barrier != registers[warp, operands[1], state.lane]:
                raise KernelError("deadlock: warps wait at different barriers")
            barrier = registers[warp, operands[1], state.lane]
            threads += count_ones(alive)
            ayes += count_ones(ballot(registers[warp, operands[2]]) & alive)
    for warp in range(len(registers)):
        alive = state.alive[warp]
        if alive:
            pc = state.pcs[warp, _any_lane(alive)]
            mode = code[pc].mode
            if mode:
                result = ayes if mode == b.COUNT else ayes > 0
                _fill(registers[warp, code[pc].results[0]], alive, np.int64(result))
            _fill(state.pcs[warp], alive, pc + 1)
    return threads > 0


@compiled
def _run_block(state, code, registers, allocations):
    warps = len(registers)
    for warp in range(warps):
        state.alive[warp] = (1 << min(state.threads - warp * WARP, WARP)) - 1
        _fill(state.pcs[warp], state.alive[warp], np.int64(0))
        _fill(registers[warp, b.BLOCK], state.alive[warp], state.block)
    state.block_time = state.time + 1
    while True:
        state.time += 1
        state.barrier_time = state.time
        for warp in range(warps):
            state.warp_times[warp] = state.time
        for turn in range(warps):
            state.warp = (turn + state.block) % warps
            _run_warp(state, code, registers[state.warp], allocations)
        if not _release(state, code, registers):
            return


def _cached(digest):
    # Numba's cache watches only this file and the closure, so the digest stands for the others.
    @numba.njit(cache=True, **OPTIONS)
    def run(states, code, registers, allocations, blocks):
        for block in blocks:
            states[0].block = block
            _run_block(states[0], code, registers, allocations)
        return digest

    return run


_SOURCES = "accesses", "arithmetic", "bytecode", "collectives", "floats", "primitives"
_TEXT = b"".join(Path(__file__).with_stem(name).read_bytes() for name in _SOURCES)
run = _cached(int(hashlib.sha256(_TEXT).hexdigest()[:15], 16))
