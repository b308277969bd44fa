"""The gated RMS norm."""

import math
from collections.abc import Sequence

import numpy as np

from .._core.arguments import Backend
from .._core.differentiation import Buffers, Gradients, Rule, Spec, Wanted
from .._core.layer import Norm
from .._core.problems import Array
from .._core.signatures import Arguments
from .checks import check_activation, check_operand, check_overflow, kernels_for


def gated_rms_norm(
    x: Array,
    gate: Array,
    weight: Array | None = None,
    *,
    activation: str | None = "silu",
    eps: float = 1e-6,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> Sequence[Array]:
    """The output, as a tuple of one."""
    return _forward(locals(), False, {})


def check_arguments(arguments: Arguments) -> None:
    """All that needs no data, so that the arguments may be arrays, tensors or `Spec`."""
    x, eps = arguments["x"], arguments["eps"]
    check_activation(arguments["activation"])
    check_operand("x", x, *(getattr(x, "shape", ()) or ["...", "d"]))
    check_operand("gate", arguments["gate"], *x.shape)
    if arguments["weight"] is not None:
        check_operand("weight", arguments["weight"], x.shape[-1])
    if eps is None or not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}; expected a finite number that isn't negative")


def _as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _problem(arguments: Arguments) -> Norm:
    check_arguments(arguments)
    x, gate, weight = _as_rows(arguments["x"]), _as_rows(arguments["gate"]), arguments["weight"]
    weight = np.ones(x.shape[1], np.float32) if weight is None else weight
    return Norm(x, gate, weight, arguments["activation"], float(arguments["eps"]))


def _forward(arguments: Arguments, saves: bool, buffers: Buffers) -> Sequence[Array]:
    (kernels, how), problem = kernels_for(arguments), _problem(arguments)
    output, is_finite = kernels.normalize(problem, how.workers, how.progress)
    if how.check_values and not is_finite:
        if not problem.eps and problem.x.size and not problem.x.any(axis=1).all():
            raise ValueError("x has a row of zeros, and eps is 0; expected a positive eps")
        check_overflow(output, [problem.x, problem.gate, problem.weight])
    return (output.reshape(arguments["x"].shape),)


def _specs(arguments: Arguments) -> tuple[list[Spec], list[Spec]]:
    check_arguments(arguments)
    return [arguments["x"]], []


def _backward(
    arguments: Arguments,
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    buffers: Buffers,
    _wanted: Wanted,
) -> Gradients:
    (kernels, how), problem = kernels_for(arguments), _problem(arguments)
    shape, d_output = arguments["x"].shape, _as_rows(cotangents[0])
    d_x, d_gate, d_weight = kernels.norm_gradients(problem, d_output, how.workers, how.progress)
    return {"x": d_x.reshape(shape), "gate": d_gate.reshape(shape), "weight": d_weight}


RULE = Rule(
    gated_rms_norm, ("x", "gate", "weight"), (), _forward, _specs, _backward, takes_half=True
)
