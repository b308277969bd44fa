"""The backward kernel. A job is one sequence and one key head, with all its value heads in turn.

Each segment has a frame of its own, which starts as the identity, and defers no decay. So the state
and its cotangent pass between segments outside any frame.

If there are too few such jobs, each is cut into parts in time. A part first propagates the
state's cotangent through the later parts' segments, with the same arithmetic but no gradients, so
the cut doesn't affect the results.
"""

from typing import NamedTuple

from ..primitives.packing import clear, copy, gather_any
from ..runtime.jit import ALL_DTYPES, inline, kernel, step
from ..runtime.machine import flush_denormals, restore_mode
from ..runtime.threads import WorkerContext, claim, hand_over, report
from ..simd import AnyView, View, each
from . import adjoint, chunk, staging, unstaging
from . import factors as building
from . import frame as frames
from .forward import checkpoint
from .staging import Operands, is_given
from .tape import Tape
from .unstaging import Targets
from .workspace import CHUNK, Tokens

# Propagating only the cotangent saves this share of a segment's time. So the parts take equally
# long if each is this fraction of the next one's length.
_PART_RATIO = 0.55


class States(NamedTuple):
    bounds: View  # (N + 1,)
    initial: AnyView  # (N, HV, d, dv)
    checkpoints: AnyView  # (·, HV, d, dv)
    #: (parts, N, HV, d, dv): of the final state on entry. Part 0 ends with the initial state's.
    cotangent: View


class Options(NamedTuple):
    scale: float
    normalize: bool
    #: Whether `factors.by_head` applies.
    is_by_head: bool


class Segment(NamedTuple):
    b: int
    head: int
    start: int
    stop: int
    #: False in a later part's segment, through which only the cotangent is propagated.
    is_own: bool


@kernel(key=lambda operands, states, *_: states.cotangent.dtype, variants=ALL_DTYPES)
def backward(
    operands: Operands,
    states: States,
    targets: Targets,
    options: Options,
    tape: Tape,
    context: WorkerContext,
) -> None:
    if hand_over(context.mailbox):
        return
    batch, length, key_heads, _ = operands.k.shape
    group, size = operands.v.shape[2] // key_heads, tape.states.shape[0] * CHUNK
    parts, sequences = states.cotangent.shape[:2]
    mode = flush_denormals()
    job = claim(context)
    while job < sequences * key_heads * parts and report(context, 0):
        n, part = job // (key_heads * parts), job % parts
        b, first_head = n if batch > 1 else 0, job // parts % key_heads * group
        first, last = states.bounds[n] - b * length, states.bounds[n + 1] - b * length
        count = -((first - last) // size)
        low, high = _first_segment(part, parts, count), _first_segment(part + 1, parts, count)
        for number in range(count - 1, low - 1, -1):
            start = first + number * size
            stop, is_own = min(start + size, last), number < high
            for head in range(first_head, first_head + group):
                segment = Segment(b, head, start, stop, is_own)
                cotangent = states.cotangent[part, n, head]
                if number == 0:
                    chunk.to_panels(states.initial[n, head], tape.states[0])
                elif is_own:
                    saved = checkpoint(states.checkpoints, b * length + start, size)
                    chunk.to_panels(saved[head], tape.states[0])
                _replay(segment, operands, options, tape)
                _cotangent_to_frame(cotangent, operands, tape)
                _rewind(segment, operands, targets, options, tape)
                chunk.from_panels(tape.cotangent, cotangent)
            if not report(context, (stop - start) * group * is_own):
                break
        job = claim(context)
    restore_mode(mode)


@inline
def _first_segment(part: int, parts: int, count: int) -> int:
    return count - round(count * (1 - _PART_RATIO ** (parts - part)) / (1 - _PART_RATIO**parts))


@inline
def _tokens_of(segment: Segment, number: int) -> slice:
    start = segment.start + number * CHUNK
    return slice(start, min(start + CHUNK, segment.stop))


@inline
def _window(operands: Operands, segment: Segment, number: int) -> Operands:
    tokens, columns = _tokens_of(segment, number), slice(0, operands.v.shape[3])
    return staging.window(operands, segment.b, tokens, segment.head, columns)


@step
def _replay(segment: Segment, operands: Operands, options: Options, tape: Tape) -> None:
    """Run the segment forwards, and record each chunk's tokens, factors, first state and writes."""
    frame, d = tape.frame, operands.k.shape[3]
    chunks, (panels, rows, width) = -((segment.start - segment.stop) // CHUNK), tape.cotangent.shape
    group = operands.v.shape[2] // operands.k.shape[2]
    has_new_keys = segment.head % group == 0 or staging.has_controls(operands)
    frames.reset(frame, is_given(operands.permutation))
    for n in range(chunks):
        tokens, factors = each(tape.tokens, n), each(tape.factors, n)
        current, upcoming = _window(operands, segment, n), _window(operands, segment, n + 1)
        if has_new_keys:
            staging.stage_keys(current, tokens, options.normalize)
        staging.stage(current, tokens, each(tape.controls, n), frame)
        _pad(tokens, current.k.shape[0])
        if options.is_by_head:
            if has_new_keys:
                building.multiply_keys(tokens, CHUNK, factors.products)
            building.by_head(tokens, CHUNK, frame, factors, True)
        else:
            building.by_channel(tokens, CHUNK, d, frame, factors, True)
        for p in range(panels):
            for t in range(p, upcoming.k.shape[0], panels):
                staging.prefetch_token(upcoming, t)
            if not segment.is_own:
                continue
            state, writes = tape.states[n, p, : rows - 1], tape.writes[n, p]
            v, unused = tokens.v[:, p * width :], tape.d_reads[0]
            chunk.read_state(state[:d], factors.readers[:CHUNK], writes)
            chunk.solve_writes(v, tokens.beta, factors.overlaps, writes, 0.0, unused)
            if n + 1 < chunks:
                target = tape.states[n + 1, p]
                chunk.update_state(state, target, factors.writers, writes, factors.gamma, True)
        gather_any(current.output, tokens.output)


@inline
def _pad(tokens: Tokens, count: int) -> None:
    """Fill up a short chunk with tokens that do nothing."""
    if count < CHUNK:
        for block in (tokens.q, tokens.k, tokens.erase, tokens.v, tokens.output):
            clear(block[count:])
        for gate in (tokens.log_decay, tokens.beta):
            clear(gate[count:])


@inline
def _cotangent_to_frame(cotangent: View, operands: Operands, tape: Tape) -> None:
    """Bring the cotangent of the segment's last state into the frame there, and into panels."""
    frame, d, width = tape.frame, cotangent.shape[0], tape.cotangent.shape[2]
    for i in range(frame.angle.shape[1]):
        frame.angle[0, i] = -frame.angle[0, i]
    for p in range(tape.cotangent.shape[0]):
        panel, columns = tape.cotangent[p], cotangent[:, p * width :]
        if is_given(operands.permutation):
            for i in range(d):
                copy(columns[i : i + 1], panel[frame.slots[i] :])
        else:
            copy(columns, panel)
        clear(panel[d:])
        staging.rotate_state(panel[:d], operands, frame, tape.controls.spare[0])


@step
def _rewind(
    segment: Segment, operands: Operands, targets: Targets, options: Options, tape: Tape
) -> None:
    """Take the cotangent back through the recorded chunks, and write their gradients."""
    cotangent, d_reads, products = tape.cotangent, tape.d_reads, tape.products
    (panels, rows, width), d = cotangent.shape, operands.k.shape[3]
    rotates, group = is_given(operands.rotation), operands.v.shape[2] // operands.k.shape[2]
    for n in range((segment.stop - segment.start - 1) // CHUNK, -1, -1):
        tokens, factors = each(tape.tokens, n), each(tape.factors, n)
        state, writes = tape.states[n], tape.writes[n]
        own = unstaging.window(targets, segment.b, _tokens_of(segment, n), segment.head)
        adjoint.conjugate(factors.readers)
        adjoint.conjugate(factors.writers)

        if segment.is_own:
            adjoint.direct_paths(state, cotangent, products.carried, rotates)
            adjoint.contract(cotangent, writes, products.written)
        for p in range(panels):
            for t in range(p, own.beta.shape[0] * segment.is_own, panels):
                unstaging.prefetch_token(own, t)
            panel = cotangent[p, : rows - 1]
            chunk.read_state(panel[:d], factors.writers, d_reads[p])
            adjoint.solve_d_reads(
                tokens.output[:, p * width :], factors.overlaps, d_reads[p], options.scale
            )
            chunk.update_state(panel, panel, factors.readers, d_reads[p], factors.gamma, True)
        if not segment.is_own:
            continue
        adjoint.contract(state, d_reads, products.read)
        adjoint.contract(writes, d_reads, products.pairs)
        adjoint.follow_paths(tokens, products, tape.gradients, rotates)

        controls, normalize = each(tape.controls, n), options.normalize
        unstaging.unstage(tape.gradients, tokens, controls, operands, own, normalize)
        unstaging.store_keys(tape.gradients, d, tape.key_sums[n], own, segment.head % group, group)
