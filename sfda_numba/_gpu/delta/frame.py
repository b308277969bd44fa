"""Taking a problem's controls out of its recurrence, and putting them back in its results."""

from typing import Any, NamedTuple

import numpy as np

from ..._core.problems import LARGEST_ANGLE, Array, DeltaProblem
from ..._cuda.delta import frame as kernels
from ..._cuda.delta.frame import THREADS, WALK_BYTES, Controls, Frames, Vectors
from ..._cuda.delta.mode import Mode
from ..._cuda.delta.sequences import WHOLE, Sequences
from ..._cuda.delta.tokens import Tokens
from ..._cuda.jit import WARP, Kernel, Static, card
from ..arrays import converted, to_device, xp
from .plan import slots

# Up to this length, one walk through a sequence is quicker than two through its pieces and a scan.
_LONGEST_WHOLE = 64


def _frames(count: int, heads: int, d: int) -> Frames:
    return Frames(*(xp.empty((count, heads, d), dtype) for dtype in (np.int32, np.int64)))


class Frame(NamedTuple):
    mode: Mode
    sequences: Sequences
    shift: int
    controls: Controls
    #: After each piece, unless the sequences are whole; and once entered, after each sequence.
    pieces: Frames
    ends: Frames

    @classmethod
    def of(
        cls, problem: DeltaProblem, mode: Mode, sequences: Sequences, shift: int | None = None
    ) -> "Frame | None":
        """None if there is no control. By default, pieces are about as many as they are long."""
        angle = problem.rotation if problem.phase is None else problem.phase
        permutation, (number, heads, d, _) = problem.permutation, problem.state_shape
        if angle is None and permutation is None:
            return None
        if d > (most := card().shared_bytes // WALK_BYTES):
            raise ValueError(
                f"d is {d}; expected at most {most} for a phase, rotation or permutation on this "
                "GPU. Use backend='cpu'"
            )
        if shift is None:
            is_short = problem.longest <= _LONGEST_WHOLE
            shift = WHOLE if is_short else problem.longest.bit_length() // 2
        absent = *problem.beta.shape, 0
        if angle is None:
            angle = xp.empty(absent, np.float32)
        if permutation is None:
            permutation = xp.empty(absent, np.int64)
        controls = Controls(
            to_device(angle) if angle.dtype.char in "eEf" else converted(angle, np.dtype(float)),
            converted(permutation, np.dtype(np.int32 if permutation.dtype == "i4" else np.int64)),
            LARGEST_ANGLE,
        )
        pieces = _frames(slots(sequences, len(problem.beta), shift), heads, d)
        frame = cls(mode, sequences, shift, controls, pieces, _frames(number, heads, d))
        if shift != WHOLE:
            frame._launch(kernels.sum_frames, pieces)(Static(mode), *frame[1:5])
            frame._launch(kernels.scan_frames, frame.ends)(sequences, shift, pieces)
        return frame

    def _launch(self, kernel: Kernel, frames: Frames) -> Any:
        """With a block for each of these frames."""
        count, heads, d = frames.slots.shape
        return kernel[count * heads, min(d, THREADS), d * WALK_BYTES]

    def move(self, source: Vectors, target: Vectors, is_reverse: bool) -> None:
        mode = Static(self.mode._replace(is_reverse=is_reverse))
        self._launch(kernels.change_frame, self.pieces)(mode, *self[1:], source, target)

    def enter(self, given: Tokens, dtype: np.dtype[Any]) -> Tokens:
        """The tokens in the frame, where each value head has its own."""
        tokens, d, real = given.beta.shape[:3], given.k.shape[3], np.finfo(dtype).dtype
        q, k, erase = (xp.empty((*tokens, x.shape[3]), dtype) for x in given[:3])
        log_decay, no_angle = xp.empty((*tokens, d), real), xp.empty((*tokens, 0), real)
        self.move(Vectors(*given[:4], no_angle), Vectors(q, k, erase, log_decay, no_angle), False)
        return Tokens(q, k, erase, log_decay, *given[4:])

    def turn(self, frames: Frames, source: Array, target: Array, is_reverse: bool) -> None:
        """Bring states out of these frames, or in reverse into them."""
        count, heads, d, _ = target.shape
        mode = Mode("double", self.mode.is_complex, is_reverse=is_reverse, turn=self.mode.turn)
        blocks = -(-count * heads * d // (THREADS // WARP))
        kernels.turn_states[blocks, THREADS](Static(mode), frames, source, target)
