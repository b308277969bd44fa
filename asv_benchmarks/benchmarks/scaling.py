"""How the CPU kernels scale with the number of threads, on a machine that has many cores."""

from functools import partial

from sfda_numba import attention, kernel_regression, sfda, sfda_vjp

from . import delta, softmax
from .measure import THREADS, best_times, in_unit


def _sfda_with_gradients(*arguments, workers):
    (output, _), pullback = sfda_vjp(*arguments, workers=workers)
    return pullback(output)


_CALLS = {
    "sfda": lambda: partial(sfda, *delta.inputs(1, 4096, 16, 128)),
    "sfda_vjp": lambda: partial(_sfda_with_gradients, *delta.inputs(1, 2048, 16, 128)),
    "attention": lambda: partial(attention, *softmax.inputs("normal", 10**6, 2), scale=10),
    "kernel_regression": lambda: partial(
        kernel_regression, *softmax.inputs("normal", 10**6, 2), 0.05
    ),
}


class Threads:
    param_names = ("function", "workers")
    params = (list(_CALLS), [4, 8, 16])

    def setup(self, function, workers):
        if workers > THREADS:
            raise NotImplementedError(f"there are only {THREADS} cores")
        self.call = _CALLS[function]()

    @in_unit("times one thread")
    def track_gain(self, _, workers):
        one, many = best_times(*(partial(self.call, workers=n) for n in (1, workers)), rounds=1)
        return one / many
