"""Checks of delta attention, its WY factors and the dense template."""

import ctypes
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .._core.arguments import Backend
from .._core.problems import Array
from .._core.workers import OpenMPTeam
from ..delta import sfda, sfda_vjp, wy_factors
from ..template import dense_delta
from .comparison import Comparison, max_error, name_of, normal, rms_error, send, sent

# The documented accuracy of results and of gradients, relative to the largest entry. Gradients in
# double precision get the same factor of ten as those in single.
_SINGLE, _DOUBLE = (1e-5, 1e-4), (1e-12, 1e-11)
# That of half precision on the GPU, as a relative RMS error. The gates' gradients have their own.
_HALF, _HALF_GATES = (0.005, 0.008), 0.02
_GATES = "log_decay", "beta", "phase", "rotation"
# Enough for either backend to replay the last call.
_REPEATS = 4


def _one_after_another(task: int, data: int, threads: int, flags: int) -> None:
    """What ``GOMP_parallel`` does, with no need of OpenMP."""
    for _ in range(threads):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(task)(data)


class Delta(NamedTuple):
    """`sfda`, or `sfda_vjp` and its pullback. The default sizes fill no chunk, tile or vector."""

    dtype: str
    method: Literal["auto", "chunk", "recurrent"] = "chunk"
    d: int = 22
    dv: int = 19
    length: int = 75
    batch: int = 2
    #: The number of key heads, and of value heads.
    heads: tuple[int, int] = (2, 2)
    #: Each of these has a decay of its own.
    decay: Literal["head", "channel"] = "channel"
    control: Literal["", "phase", "rotation", "permutation"] = ""
    #: Three sequences in a batch of one. The second is empty.
    packed: bool = False
    gradients: bool = False
    #: The forward call is made several times with no check of values, as in decoding.
    repeated: bool = False
    #: The call takes the path for PyTorch's threads.
    team: bool = False

    @property
    def name(self) -> str:
        words = self.method, self.dtype, f"d{self.d}", f"T{self.length}", self.decay, self.control
        flags = {"packed": self.packed, "gradients": self.gradients, "repeated": self.repeated}
        return name_of("delta", *words, **flags, team=self.team)

    def arguments(self) -> dict[str, Any]:
        """Stable inputs, with an initial state."""
        rng, (key_heads, heads) = np.random.default_rng(0), self.heads
        tokens = 1 if self.packed else self.batch, self.length
        channels = *tokens, heads, self.d // 2 if self.control == "rotation" else self.d
        wide = self.dtype if np.dtype(self.dtype).itemsize > 2 else "float32"
        real = np.finfo(np.dtype(wide)).dtype
        arguments = {
            "q": normal(rng, (*tokens, key_heads, self.d), self.dtype),
            "k": normal(rng, (*tokens, key_heads, self.d), self.dtype),
            "v": normal(rng, (*tokens, heads, self.dv), self.dtype),
            "log_decay": -0.1 * rng.random(channels[: 3 if self.decay == "head" else 4], real),
            "beta": 2 * rng.random((*tokens, heads), real),
            "initial_state": normal(
                rng, (3 if self.packed else self.batch, heads, self.d, self.dv), wide
            ),
            "normalize": True,
        }
        if self.control == "permutation":
            arguments["permutation"] = rng.random(channels).argsort()
        elif self.control:
            arguments[self.control] = rng.uniform(-4, 4, channels).astype(real)
        if self.packed:
            arguments["cu_seqlens"] = np.array([0, self.length // 7, self.length // 7, self.length])
        return arguments

    def run(self, backend: Backend) -> Iterator[Comparison]:
        arguments = self.arguments()
        on_backend = sent(arguments | {"method": self.method}, backend)
        if self.team:
            on_backend["workers"] = OpenMPTeam(2, _one_after_another)
        if not self.gradients:
            expected = sfda(**arguments, backend="reference")
            for _ in range(_REPEATS if self.repeated else 1):
                yield from self.compare(
                    sfda(**on_backend, check_values=not self.repeated), expected
                )
            return
        results, pullback = sfda_vjp(**on_backend)
        expected, exact_pullback = sfda_vjp(**arguments, backend="reference")
        yield from self.compare(results, expected)
        rng = np.random.default_rng(1)
        cotangents = [normal(rng, x.shape, x.dtype) for x in expected]
        gradients = pullback(*(send(x, backend) for x in cotangents))
        for name, exact in exact_pullback(*cotangents).items():
            yield self.compare_one(name, gradients[name], exact, is_gradient=True)

    def compare(self, results: Any, expected: Any) -> Iterator[Comparison]:
        return map(self.compare_one, ("output", "state"), results, expected)

    def compare_one(
        self, name: str, got: Any, expected: Array, is_gradient: bool = False
    ) -> Comparison:
        label = f"d_{name}" if is_gradient else name
        if np.dtype(self.dtype).itemsize == 2:
            tolerance = _HALF_GATES if name in _GATES else _HALF[is_gradient]
            return Comparison(label, rms_error(got, expected), tolerance)
        tolerances = _SINGLE if self.dtype in ("float32", "complex64") else _DOUBLE
        return Comparison(label, max_error(got, expected), tolerances[is_gradient])


class Factors(NamedTuple):
    """`wy_factors`."""

    dtype: str

    @property
    def name(self) -> str:
        return name_of("wy", self.dtype)

    def run(self, backend: Backend) -> Iterator[Comparison]:
        problem = Delta(self.dtype, length=19)
        arguments = problem.arguments()
        arguments = {name: arguments[name] for name in ("k", "log_decay", "beta", "normalize")}
        got, expected = (wy_factors(**sent(arguments, x)) for x in (backend, "reference"))
        for name in "YMW":
            yield problem.compare_one(name, getattr(got, name), getattr(expected, name))


class Template(NamedTuple):
    """`dense_delta`, with unitary matrices."""

    dtype: str

    @property
    def name(self) -> str:
        return name_of("template", self.dtype)

    def run(self, backend: Backend) -> Iterator[Comparison]:
        problem, rng = Delta(self.dtype), np.random.default_rng(1)
        arguments = problem.arguments()
        del arguments["log_decay"]
        arguments["matrices"] = np.linalg.qr(normal(rng, (3, problem.d, problem.d), self.dtype)).Q
        arguments["symbols"] = rng.integers(3, size=arguments["beta"].shape)
        return problem.compare(*(dense_delta(**sent(arguments, x)) for x in (backend, "reference")))
