"""Checks of the rest of a delta layer. They run on NumPy arrays, so they need no PyTorch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from .._core.arguments import Backend
from .._core.differentiation import Rule
from .._cpu.layer import decoding
from .._cpu.layer.elementwise import CODES
from .._layer import convolution, norm
from ..delta import sfda
from .comparison import Comparison, max_error, name_of, normal, sent

# Relative to the largest entry. Half precision has the error of one rounding.
_TOLERANCES = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 1e-5, "float64": 1e-12}


def _widened(arguments: dict[str, Any]) -> dict[str, Any]:
    """With every array of floats in double precision."""
    floats = {name: x for name, x in arguments.items() if getattr(x, "dtype", "") in [*_TOLERANCES]}
    return arguments | {name: x.astype(float) for name, x in floats.items()}


class Layer(NamedTuple):
    """`causal_conv1d` and `gated_rms_norm` with their gradients, and a step of decoding."""

    dtype: str

    @property
    def name(self) -> str:
        return name_of("layer", self.dtype)

    def run(self, backend: Backend) -> Iterator[Comparison]:
        shapes = {"x": (1, 75, 83), "weight": (83, 4), "bias": (83,), "initial_state": (3, 3, 83)}
        options = {"activation": "silu", "cu_seqlens": np.array([0, 2, 2, 75])}
        yield from self.both_passes(convolution.RULE, self.arrays(shapes) | options, backend)
        arrays = self.arrays({"x": (75, 2, 19), "gate": (75, 2, 19), "weight": (19,)})
        yield from self.both_passes(norm.RULE, arrays, backend)
        yield from self.decoding()

    def arrays(self, shapes: dict[str, Any]) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        return {name: normal(rng, shape, self.dtype) for name, shape in shapes.items()}

    def compare(self, name: str, got: Any, expected: Any) -> Comparison:
        return Comparison(name, max_error(got, expected), _TOLERANCES[self.dtype])

    def both_passes(
        self, rule: Rule, given: dict[str, Any], backend: Backend
    ) -> Iterator[Comparison]:
        ours, exact = rule.bind(**sent(given, backend)), rule.bind(**_widened(given))
        exact["backend"], name = "reference", rule.function.__name__
        results = rule.forward(ours, True, {})
        for got, expected in zip(results, rule.forward(exact, True, {}), strict=True):
            yield self.compare(name, got, expected)
        cotangents = [normal(np.random.default_rng(1), x.shape, x.dtype) for x in results]
        gradients = rule.backward(ours, [], cotangents, {}, rule.variables)
        for variable, expected in rule.backward(exact, [], cotangents, {}, rule.variables).items():
            yield self.compare(f"d_{variable} of {name}", gradients[variable], expected)

    def decoding(self) -> Iterator[Comparison]:
        batch, heads, d, dv, width = 3, 4, 22, 19, 4  # and two key heads
        channels = 4 * d + heads * dv
        sizes = {"qkv": channels, "gate": heads * dv, "strength": heads, "decay": heads}
        shapes = {
            name: (batch, n) for name, n in (sizes | {"conv_state": channels * width}).items()
        }
        sizes = {"conv_weight": channels * width, "conv_bias": channels, "norm_weight": dv}
        sizes |= {"log_rate": heads, "decay_bias": heads}
        arrays = self.arrays(shapes | {name: (1, n) for name, n in sizes.items()})
        x = decoding.Operands(**_widened(arrays))
        dtype = np.promote_types(self.dtype, np.float32)
        state = normal(np.random.default_rng(1), (batch, heads, d, dv), dtype)

        qkv, _ = convolution.causal_conv1d(
            x.qkv[:, None], x.conv_weight.reshape(channels, width), x.conv_bias[0],
            activation="silu", initial_state=x.conv_state.reshape(batch, -1, width).mT[:, 1:],
            backend="reference",
        )  # fmt: skip
        q, k = np.split(qkv[..., : 4 * d].reshape(batch, 1, 4, d), 2, axis=2)
        log_decay = -np.exp(x.log_rate) * np.logaddexp(0, x.decay + x.decay_bias)
        read, final = sfda(
            q, k, qkv[..., 4 * d :].reshape(batch, 1, heads, dv), log_decay[:, None],
            2 * expit(x.strength[:, None]), normalize=True,
            initial_state=state, backend="reference",
        )  # fmt: skip
        gate = x.gate.reshape(read.shape)
        (expected,) = norm.gated_rms_norm(read, gate, x.norm_weight[0], backend="reference")

        options = decoding.Options(CODES["silu"], CODES["silu"], eps=1e-6, largest_beta=2.0)
        output = decoding.decode(decoding.Operands(**arrays), state, options, workers=2)
        yield self.compare("decoded output", output.reshape(expected.shape), expected)
        yield self.compare("decoded state", state, final)
