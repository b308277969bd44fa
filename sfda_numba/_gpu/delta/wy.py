"""The WY factors of one chunk, in double precision."""

import math

import cupy
import numpy as np

from ..._core.norms import unit_rows
from ..._core.problems import LARGEST_LOG_DECAY, DeltaProblem, FactorArrays
from ..._cuda.delta import wy as kernels
from ..._cuda.delta.frame import Frames
from ..._cuda.jit import WARP, Static
from .operands import Operands
from .plan import tiles_in


def factorize(problem: DeltaProblem, result: FactorArrays) -> None:
    """Fill in the factors."""
    batch, heads, prefixes, d, length = result.Y.shape
    problem = problem._replace(q=problem.k, dtype=result.Y.dtype)
    operands = Operands.of(problem, frame_shift=0)  # with a frame for each token
    tokens, frame, mode = operands.tokens, operands.frame, Static(operands.mode)

    k = tokens.k.astype(problem.dtype).repeat(heads // tokens.k.shape[2], axis=2)
    k = unit_rows(k) if problem.normalize else k
    if problem.erase is None:  # the paper has beta on the write key
        writers, erasers = tokens.beta.astype(float) * k, k
    else:
        writers, erasers = k, tokens.erase.astype(problem.dtype)
    decays = cupy.exp(cupy.minimum(tokens.log_decay.astype(float), 0))
    decays = cupy.where(tokens.log_decay > LARGEST_LOG_DECAY, np.nan, decays)
    gammas = decays.cumprod(axis=1)
    result.W[...] = (gammas * erasers).transpose(0, 2, 3, 1)

    overlaps, threads = cupy.zeros_like(result.M), WARP * kernels.WARPS
    Y = cupy.zeros_like(result.Y) if frame else result.Y
    blocks = -(-batch * heads * tiles_in(length) // kernels.WARPS)
    kernels.decay_keys[blocks, threads](mode, writers, erasers, decays, Y, overlaps)
    kernels.substitute[-(-batch * heads * length // threads), threads](overlaps, result.M)

    result.decays[...] = gammas[:, length - prefixes :].swapaxes(1, 2)
    if frame:
        # Each sequence has one slot to spare.
        by_token = (x.reshape(batch, length + 1, heads, d) for x in frame.pieces)
        slots, turns = (x[:, length - prefixes : length].swapaxes(1, 2) for x in by_token)
        frames = Frames(*(x.reshape(-1, prefixes, d) for x in (slots, turns)))
        states = batch * heads, prefixes, d, length
        frame.turn(frames, Y.reshape(states), result.Y.reshape(states), is_reverse=False)
        result.sources[...] = slots
        result.decays[...] = cupy.take_along_axis(result.decays, result.sources, axis=3)
        angles = turns[..., :: 1 + operands.mode.has_rotation] * (math.tau / 2**64)
        result.angles[..., : angles.shape[3]] = angles
