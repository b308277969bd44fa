"""`sfda`, through the public function. Shapes are (B, T, H, d), or (B, T, H, d, dv)."""

import math
from functools import partial

import numpy as np

from sfda_numba import sfda

from .delta_peers import onnxruntime_kda, plain_loop, realify
from .errors import error
from .measure import THREADS, best_time, in_unit, ratio_of_times, shortened, start_time
from .peak import share_of_peak


def inputs(batch, length, heads, d, dv=None, dtype=np.float32):
    rng = np.random.default_rng(0)
    tokens = batch, shortened(length, 192), heads

    def normal(size):
        parts = rng.standard_normal((*tokens, size * np.dtype(dtype).itemsize // 4), np.float32)
        return parts.view(dtype)

    q, k, v = normal(d), normal(d), normal(dv or d)
    k /= np.linalg.norm(k, axis=3, keepdims=True)
    return q, k, v, -0.1 * rng.random(q.shape, np.float32), rng.random(tokens, np.float32)


def _check(ours, theirs):
    assert error(ours, theirs) <= 1e-4


class _AgainstPeer:
    """`setup` provides the calls `ours` and `peer`, and the `flop` spent on the state."""

    @in_unit("seconds")
    def track_time(self, *_):
        return best_time(self.ours)

    @in_unit("times the peer")
    def track_speedup(self, *_):
        return ratio_of_times(self.peer, self.ours)

    @in_unit("%")
    def track_share_of_peak(self, *_):
        return share_of_peak(self.ours, self.flop)


class Real(_AgainstPeer):
    param_names = ("(B, T, H, d)",)
    params = (
        [
            (1, 4096, 16, 128),
            (1, 16384, 1, 128),
            (8, 512, 8, 64),
            (4, 1024, 8, 256),
            (2, 1000, 6, 48),
            (3, 777, 5, 100),
            (2, 500, 4, 257),
            (1, 3001, 3, 80, 160),
            (64, 33, 4, 64),
        ],
    )

    def setup(self, shape):
        arguments = inputs(*shape)
        self.ours = partial(sfda, *arguments)
        self.peer = onnxruntime_kda(*arguments, threads=THREADS)
        self.flop = 6 * math.prod(shape[:4]) * shape[-1]
        _check(self.ours()[0], self.peer()[0])


class Complex(_AgainstPeer):
    """With a phase. The peer's one run of the realified problem gives only the real parts."""

    def setup(self):
        arguments = q, _, _, log_decay, _ = inputs(1, 4096, 16, 64, dtype=np.complex64)
        phase = 30 * log_decay
        self.ours = partial(sfda, *arguments, phase=phase)
        self.peer = onnxruntime_kda(*realify(*arguments, phase), scale=1 / 8, threads=THREADS)
        self.flop = 24 * q.size * 64
        _check(self.ours()[0].real, self.peer()[0][:, 1::2])


class Decoding(_AgainstPeer):
    param_names = ("(B, T, H, d)",)
    params = ([(1, 1, 32, 128), (16, 1, 32, 128)],)

    def setup(self, shape):
        batch, _, heads, d = shape
        arguments, state = inputs(*shape), np.ones((batch, heads, d, d), np.float32)
        self.ours = partial(sfda, *arguments, initial_state=state, overwrite_state=True)
        self.peer = onnxruntime_kda(*arguments, state=state.copy(), threads=THREADS, spins=True)
        self.flop = 6 * state.size
        _check(self.ours()[0], self.peer()[0])


class SmallHeads:
    """The peer is a plain Numba loop."""

    param_names = ("d",)
    params = ([1, 2, 3, 4, 6, 8, 16],)

    @in_unit("times the peer")
    def track_speedup(self, d):
        arguments = inputs(4, 8192, 8, d)
        ours, peer = partial(sfda, *arguments), partial(plain_loop, *arguments)
        _check(ours()[0], peer()[0])
        return ratio_of_times(peer, ours)


class Options:
    """What each option costs at (1, 4096, 16, 128), beside the same call without it."""

    param_names = ("option",)
    params = (
        ["float64", "strong decay", "normalize", "erase", "phase", "rotation", "permutation"],
    )

    def setup(self, option):
        dtype = np.complex64 if option == "phase" else np.float32
        arguments = q, k, v, log_decay, beta = inputs(1, 4096, 16, 128, dtype=dtype)
        self.plain = partial(sfda, *arguments)
        match option:
            case "float64":
                self.varied = partial(sfda, *(x.astype(np.float64) for x in arguments))
            case "strong decay":
                self.varied = partial(sfda, q, k, v, 300 * log_decay, beta)
            case "rotation":
                half = log_decay[..., :64].copy()
                self.varied = partial(sfda, q, k, v, half, beta, rotation=30 * half)
            case "permutation":
                self.varied = partial(self.plain, permutation=log_decay.argsort())
            case _:
                value = {"normalize": True, "erase": k / 2, "phase": 30 * log_decay}[option]
                self.varied = partial(self.plain, **{option: value})

    @in_unit("times the plain call")
    def track_cost(self, _):
        return ratio_of_times(self.varied, self.plain)


class Start:
    """A new process that imports the package and makes one call."""

    param_names = ("dtype", "cache")
    params = (["float32", "complex128"], ["cold", "warm"])

    @in_unit("seconds")
    def track_first_call(self, dtype, cache):
        program = f"import numpy, sfda_numba; x = numpy.ones((1, 1), '{dtype}')\n"
        program += "sfda_numba.sfda(x, x, x, None, 1)"
        return start_time(program, warm=cache == "warm")
