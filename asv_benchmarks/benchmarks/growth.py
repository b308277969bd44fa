"""The cost of ten times the usual length, as a multiple of the usual length's."""

from . import delta, softmax
from .frameworks import our_call
from .measure import in_unit, peak_memory, ratio_of_times

_KEYWORDS = {
    "sfda": {},
    "sfda_vjp": {},
    "attention": {"scale": 10},
    "causal attention": {"scale": 10, "causal": True},
    "attention_vjp": {"scale": 10},
    "kernel_regression": {"bandwidth": 0.05},
}


def _call(case, factor):
    name = case.removeprefix("causal ").removesuffix("_vjp")
    if name == "sfda":
        arrays = delta.inputs(1, 4096 * factor, 4, 128)
    else:
        arrays = softmax.inputs("normal", 10**5 * factor, 2)
    cotangent = arrays[2][::-1].copy() if case.endswith("_vjp") else None
    return our_call(name, arrays, cotangent, **_KEYWORDS[case])


class Growth:
    """From (1, 4096, 4, 128) for `sfda`, and from 10⁵ normal points in the plane for the rest."""

    param_names = ("function",)
    params = (list(_KEYWORDS),)

    def setup(self, case):
        self.long, self.usual = _call(case, 10), _call(case, 1)

    @in_unit("times the usual length's")
    def track_time(self, _):
        return ratio_of_times(self.long, self.usual, rounds=2, seconds=0.2)

    @in_unit("times the usual length's")
    def track_peak_memory(self, _):
        return peak_memory(self.long) / peak_memory(self.usual)
