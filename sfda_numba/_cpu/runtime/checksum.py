"""Telling whether an array has changed, at the speed of memory and with no copy of it.

The standard library's checksums would add a fifth to the time of a gradient.
"""

from typing import Any

import numpy as np

from ..._core.problems import Array
from ..simd import View
from .jit import inline, kernel

# Up to this many bytes, a copy is quicker than a call of the kernel.
_LARGEST_COPIED = 2**15
# A strided array is read through a buffer of this many entries.
_BUFFER = 2**13
# The kernel takes this many bytes at a time, as four words in independent chains.
_STRIPE = 32
# The multipliers of xxHash64.
_FIRST, _SECOND = np.uint64(0x9E3779B185EBCA87), np.uint64(0xC2B2AE3D27D4EB4F)


@inline
def _mix(state: Any, word: Any) -> Any:
    """A round of xxHash64. It is one-to-one in each argument, so no lone change is ever missed."""
    total = state + word * _SECOND
    return (total << np.uint64(31) | total >> np.uint64(33)) * _FIRST


@kernel()
def _absorb(words: View, state: View) -> None:
    a, b, c, d = state[0], state[1], state[2], state[3]
    for i in range(0, words.shape[0], 4):
        a, b = _mix(a, words[i]), _mix(b, words[i + 1])
        c, d = _mix(c, words[i + 2]), _mix(d, words[i + 3])
    state[0], state[1], state[2], state[3] = a, b, c, d


def checksum(x: Array) -> bytes:
    """A digest of the entries, to compare with the same array's at another time."""
    if x.nbytes <= _LARGEST_COPIED:
        return x.tobytes()
    state, tails = np.zeros(4, np.uint64), []
    flags: Any = "external_loop", "buffered", "grow_inner"
    operand_flags: Any = "readonly", "contig"
    for part in np.nditer(x, flags, operand_flags, buffersize=_BUFFER):
        data = np.asarray(part).view(np.uint8)
        whole = len(data) - len(data) % _STRIPE
        _absorb(data[:whole].view(np.uint64), state)
        tails.append(data[whole:].tobytes())
    return b"".join([state.tobytes(), *tails])
