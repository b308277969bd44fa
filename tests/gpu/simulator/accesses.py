"""Loads, stores and atomics, and the checks on them.

Each granule of shared memory has a stamp for its last write and one for its reads: the time, which
advances at every synchronization, and the thread.
"""

import numpy as np

from .arithmetic import evaluate, extend
from .bytecode import GENERIC, LOCAL, SHARED, WARP, WIDTH, WINDOW, KernelError, Op
from .primitives import compiled, inlined, load, store

_THREAD, _SEVERAL_LANES, _ATOMIC, _TIME = 0x3FF, 0x400, 0x800, 12


@inlined
def _is_concurrent(state, stamp, thread):
    """Whether nothing orders a stamped access before what this thread does now."""
    other, time = stamp & _THREAD, stamp >> _TIME
    if other // WARP != thread // WARP:
        return time >= state.barrier_time
    return time >= state.warp_times[state.warp] and (other != thread or stamp & _SEVERAL_LANES != 0)


@inlined
def _watch(state, op, address, size, thread, is_change):
    """Threads may write the same value together, and update one atomically."""
    stamp = state.time << _TIME | thread
    for granule in range(address >> state.granule, address + size >> state.granule):
        written, read = state.writes[granule], state.reads[granule]
        if op != Op.ST and written >> _TIME < state.block_time:
            raise KernelError("read of shared memory that this block hasn't written")
        is_harmless = written & _ATOMIC != 0 if op == Op.ATOM else op == Op.ST and not is_change
        if not is_harmless and _is_concurrent(state, written, thread):
            state.rival = written & _THREAD
            raise KernelError("race in shared memory with a write")
        if op == Op.LD:
            if not _is_concurrent(state, read, thread):
                state.reads[granule] = stamp
            elif (read & _THREAD) // WARP == state.warp:
                state.reads[granule] = read | _SEVERAL_LANES
        elif _is_concurrent(state, read, thread):
            state.rival = read & _THREAD
            raise KernelError("race in shared memory with a read")
        else:
            state.writes[granule] = stamp | _ATOMIC * (op == Op.ATOM)


@inlined
def _allocation(allocations, address):
    """The start and the end of the last one that starts at or before an address."""
    low, high = 0, len(allocations)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if allocations[middle, 0] <= address else (low, middle)
    return allocations[low, 0], allocations[low, 1]


@compiled
def access(state, instruction, registers, active, allocations):
    op, kind, count = np.int64(instruction.op), np.int64(instruction.kind), instruction.count
    results, operands = instruction.results, instruction.operands
    each = (kind & WIDTH) // 8
    size, start, end = each * count, 0, 0
    for lane in range(WARP):
        if not active >> lane & 1:
            continue
        thread, space = state.warp * WARP + lane, np.int64(instruction.mode)
        address = extend(registers[operands[0], lane] + instruction.offset, instruction.source)
        if space == GENERIC and SHARED <= address >> WINDOW <= LOCAL:
            space, address = address >> WINDOW, address & (1 << WINDOW) - 1
        state.lane, state.address = lane, address
        if address & size - 1:
            raise KernelError("misaligned access")
        if space == SHARED:
            if not 0 <= address <= state.shared_bytes - size:
                raise KernelError("access outside the block's shared memory")
            is_change = False
            for n in range(count if op == Op.ST else 0):
                before = load(state.shared + address + n * each, each)
                is_change |= before != extend(registers[operands[1 + n], lane], 8 * each)
            _watch(state, op, address, size, thread, is_change)
            address += state.shared
        elif space == LOCAL:
            if not 0 <= address <= state.local_bytes - size:
                raise KernelError("access outside the thread's local memory")
            address += state.local + thread * state.local_bytes
        elif not start <= address <= end - size:
            start, end = _allocation(allocations, address)
            if not start <= address <= end - size:
                raise KernelError("access outside any allocation on this device")
        if op == Op.LD:
            for n in range(count):
                registers[results[n], lane] = extend(load(address + n * each, each), kind)
        elif op == Op.ST:
            for n in range(count):
                store(address + n * each, each, registers[operands[1 + n], lane])
        else:
            x, y = load(address, each), registers[operands[1], lane]
            update, none = np.int64(instruction.flags), np.int64(0)
            store(address, each, evaluate(update, kind, none, none, none, x, y, none, none))
            registers[results[0], lane] = x
