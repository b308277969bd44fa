"""The dense template and the exact memories, through their public functions."""

from functools import partial

import numpy as np

from sfda_numba import memories, sfda
from sfda_numba.template import dense_delta, run_automaton

from .delta import inputs
from .measure import best_time, in_unit, ratio_of_times, shortened

STEPS = shortened(10**6)


class Template:
    """Eight orthogonal matrices. Shapes are (B, T, H, d, dv)."""

    param_names = ("(B, T, H, d, dv)", "dtype")
    params = (
        [(1, 4096, 1, 16, 1), (4, 512, 4, 16, 16), (1, 512, 8, 64, 64)],
        ["float32", "complex64"],
    )

    def setup(self, shape, dtype):
        rng, d = np.random.default_rng(0), shape[3]
        q, k, v, _, beta = inputs(*shape, dtype=dtype)
        matrices = np.linalg.qr(rng.standard_normal((8, d, d))).Q
        self.ours = partial(dense_delta, q, k, v, matrices, rng.integers(8, size=beta.shape), beta)
        self.reference = partial(self.ours, backend="reference")
        expected, _ = self.reference()
        assert abs(self.ours()[0] - expected).max() <= 1e-5 * abs(expected).max()

    @in_unit("seconds")
    def track_time(self, *_):
        return best_time(self.ours)

    @in_unit("times the reference")
    def track_speedup(self, *_):
        return ratio_of_times(self.reference, self.ours, rounds=3)


class Automaton:
    """A million steps of an automaton whose states merge."""

    param_names = ("states",)
    params = ([4, 16, 64],)

    @in_unit("seconds")
    def track_time(self, states):
        rng = np.random.default_rng(0)
        table, symbols = rng.integers(states, size=(4, states)), rng.integers(4, size=STEPS)
        return best_time(partial(run_automaton, table, symbols), rounds=3)


def _memory(name, rng):
    match name:
        case "counters":
            return memories.CyclicCounters([2, 3, 5, 7], rng.integers(7, size=(8, 4)))
        case "dihedral":
            return memories.Dihedral(5)
        case "automaton":
            return memories.PermutationAutomaton(rng.random((4, 16)).argsort())
        case "registers":
            return memories.Registers(16)
        case "stack":
            return memories.Stack(16)
        case "routed":
            rows, shuffles = np.eye(8), rng.random((8, 8)).argsort()
            gates = {"permutation": shuffles, "log_decay": np.where(rows, -np.inf, 0)}
            return memories.RoutedWrite(rows[0], rows, rows[::-1], **gates)


class Memories:
    """A million steps in single precision, with values of four columns."""

    param_names = ("memory",)
    params = (["counters", "dihedral", "automaton", "registers", "stack", "routed"],)

    def setup(self, name):
        rng = np.random.default_rng(0)
        memory = _memory(name, rng)
        symbols = rng.integers(memory.alphabet, size=STEPS)
        if name == "stack":
            symbols = np.resize(np.repeat([memory.push, memory.peek, memory.pop], 16), STEPS)
        values = rng.standard_normal((STEPS, 4), np.float32) if memory.takes_values else None
        self.whole = partial(memory.run, symbols, values)
        self.kernel = partial(sfda, **memory.encode(symbols, values))
        start = memory.run(
            symbols[:99], None if values is None else values[:99], backend="reference"
        )
        assert np.array_equal(self.whole()[:99], start)

    @in_unit("seconds")
    def track_time(self, _):
        return best_time(self.whole)

    @in_unit("times the call to sfda")
    def track_cost_with_encoding(self, _):
        return ratio_of_times(self.whole, self.kernel, rounds=3)
