"""The library's functions on JAX arrays, under ``jit``, ``grad`` and ``vmap``.

Each takes the arguments of its NumPy namesake. Those that aren't arrays, such as `scale`, must be
static. Arguments that aren't JAX arrays are used as they are, so a float64 NumPy phase keeps its
precision without x64 mode. Under a transformation, bad input raises JAX's runtime error, with the
usual message inside it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from ._core.arguments import as_array
from ._core.arrays import snapshots
from ._core.differentiation import Rule, Spec
from ._core.problems import Array
from ._core.rounding import check_fits
from ._core.signatures import Arguments, same_signature
from ._cpu.runtime.scratch import aligned, ask_for_huge_pages
from .delta._vjp import RULE as _DELTA
from .softmax._attention_vjp import RULE as _ATTENTION
from .softmax._gaussian_vjp import DENSITY as _DENSITY
from .softmax._gaussian_vjp import REGRESSION as _REGRESSION
from .softmax._times import accepts_times

__all__ = ["attention", "kernel_log_density", "kernel_regression", "sfda"]

_Arrays = dict[str, jax.Array]
_HALVES = np.dtype(jnp.float16), np.dtype(jnp.bfloat16)


def _is_traced(operands: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(operands))


def _on_host(function: Any, specs: Any, *operands: Any) -> Any:
    """Call a function of NumPy arrays, which is first given buffers for its results to go in.

    Unlike ``jax.pure_callback``, this copies no operand, nor any result that is in its buffer.
    """

    def place(buffer: Array, result: Array) -> None:
        if not np.may_share_memory(buffer, result):
            buffer[...] = result

    @np.errstate(over="ignore", under="ignore")
    def call(_context: Any, *arrays: Any) -> None:
        buffers, *operands = jax.tree.map(np.asarray, arrays)
        jax.tree.map(ask_for_huge_pages, buffers)
        jax.tree.map(place, buffers, function(buffers, *operands))

    if _is_traced(operands):
        return buffer_callback(call, specs, vmap_method="sequential")(*operands)
    buffers = jax.tree.map(lambda spec: aligned(spec.dtype, *spec.shape), specs)
    call(None, buffers, *operands)
    return jax.device_put(buffers, may_alias=True)


def _struct(spec: Any) -> Any:
    return jax.core.ShapedArray(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype))


def _as_words(spec: Spec) -> Any:
    """An integer buffer for a saved array, which may be float64 even without x64 mode."""
    *shape, last = spec.shape
    return _struct(Spec((*shape, last * spec.dtype.itemsize // 4), np.dtype(np.uint32)))


def _bind(rule: Rule, positional: Sequence[Any], keywords: Arguments) -> Arguments:
    """A list with traced entries, such as a bandwidth for each axis, becomes one array."""
    arguments = rule.bind(*positional, **keywords)
    for name in rule.variables + rule.constants:
        if isinstance(x := arguments[name], list | tuple) and _is_traced(x):
            arguments[name] = jnp.asarray(x)
    return arguments


def _shared_half(arguments: Arguments, *names: str) -> Any:
    """The dtype of half precision that these all have, if there is one. NumPy's arrays count."""
    dtypes = [getattr(arguments[name], "dtype", None) for name in names]
    return dtypes[0] if dtypes[0] in _HALVES and len(set(dtypes)) == 1 else None


def _apply(rule: Rule, arguments: Arguments, half: Any = None) -> list[jax.Array]:
    """The results. The first is rounded to any dtype of `half` precision, if it is real."""
    arrays, specs = {}, dict(arguments)
    for name, x in arguments.items():
        if name not in rule.variables + rule.constants:
            if isinstance(x, jax.core.Tracer):
                raise TypeError(f"{name} is traced; expected a static value")
        elif isinstance(x, jax.Array):
            arrays[name] = x
            specs[name] = Spec(x.shape, np.dtype(np.float32 if x.dtype in _HALVES else x.dtype))
        elif x is not None:
            specs[name] = as_array(name, x)
    static = {name: x for name, x in arguments.items() if name not in arrays}
    try:
        result_specs, saved_specs = rule.specs(specs)
    except (AttributeError, IndexError):  # arguments with too few axes: let the function name them
        rule.forward(
            static | {name: np.zeros(x.shape, x.dtype) for name, x in arrays.items()}, False, {}
        )
        raise
    results, saved = list(map(_struct, result_specs)), list(map(_as_words, saved_specs))
    half = half if results[0].dtype == np.float32 else None

    def unpacked(words: Sequence[Array]) -> list[Array]:
        return [x.view(spec.dtype) for x, spec in zip(words, saved_specs, strict=False)]

    def forward(arrays: _Arrays, saves: bool) -> list[jax.Array]:
        def run(buffers: list[Array], arrays: Arguments) -> list[Array]:
            count = len(results)
            typed = dict(enumerate(buffers[:count] + unpacked(buffers[count:])))
            outputs = rule.forward(static | arrays, saves, typed)
            if half is not None and arguments["check_values"]:
                check_fits(outputs[0], half, jnp.finfo)
            return [*outputs[:count], *(x.view(np.uint32) for x in outputs[count:])]

        return list(_on_host(run, results + saved * saves, arrays))

    def forward_and_save(primals: dict[str, Any]) -> tuple[list[jax.Array], Any]:
        # A Python number arrives here as it was given.
        arrays = {name: jnp.asarray(x.value) for name, x in primals.items()}
        outputs = forward(arrays, True)
        # Names can reach the backward pass only as part of a tree's structure.
        perturbed = dict.fromkeys(name for name, x in primals.items() if x.perturbed)
        return outputs[: len(results)], (arrays, outputs[len(results) :], perturbed)

    def backward(kept: Any, cotangents: Sequence[Any]) -> tuple[dict[str, Any]]:
        arrays, saved, perturbed = kept
        cotangents = [
            jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in cotangents
        ]
        wanted = {
            name: _struct(arrays[name])
            for name in perturbed
            if name in rule.variables and jnp.issubdtype(arrays[name].dtype, jnp.inexact)
        }

        # JAX's cotangents and gradients are the conjugates of the library's.
        def run(buffers: Arguments, arrays: Arguments, saved: Any, cotangents: Any) -> Arguments:
            given = [x.conj() if x.dtype.kind == "c" else x for x in cotangents]
            gradients = rule.gradients(static | arrays, unpacked(saved), given, buffers, wanted)
            for x in gradients.values():
                if x.dtype.kind == "c":
                    np.conjugate(x, out=x)
            return gradients

        gradients = _on_host(run, wanted, arrays, saved, cotangents)
        return ({name: gradients.get(name) for name in arrays},)

    if _is_traced(arrays):
        static = snapshots(static)  # both passes may run long after this call
        function = jax.custom_vjp(lambda arrays: forward(arrays, False))
        function.defvjp(forward_and_save, backward, symbolic_zeros=True)
        output, *others = function(arrays)
    else:  # nothing can ask for a gradient, and `custom_vjp` is slow
        output, *others = forward(arrays, False)
    return [output if half is None else output.astype(half), *others]


@same_signature(_DELTA.function)
def sfda(*positional: Any, **keywords: Any) -> tuple[jax.Array, jax.Array]:
    """`sfda_numba.sfda` on JAX arrays, which are immutable, so `overwrite_state` raises.

    Examples
    --------
    >>> import jax
    >>> from sfda_numba.jax import sfda
    >>> q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 100, 4, 32))
    >>> def loss(beta):
    ...     return sfda(q, k, v, None, beta, normalize=True)[0].sum()
    >>> jax.jit(jax.grad(loss))(0.5).shape
    ()
    """
    arguments = _bind(_DELTA, positional, keywords)
    if arguments["overwrite_state"]:
        raise ValueError("overwrite_state is True, but JAX arrays are immutable; expected False")
    output, state = _apply(_DELTA, arguments, _shared_half(arguments, "q", "k", "v"))
    return output, state


@same_signature(_ATTENTION.function)
def attention(*positional: Any, **keywords: Any) -> Any:
    """`sfda_numba.attention` on JAX arrays. Without x64 mode, `lse` is float32."""
    arguments = _bind(_ATTENTION, positional, keywords)
    output, *lse = _apply(_ATTENTION, arguments, _shared_half(arguments, "q", "k", "v"))
    return (None if arguments["v"] is None else output, *lse) if lse else output


@accepts_times
@same_signature(_REGRESSION.function)
def kernel_regression(*positional: Any, **keywords: Any) -> jax.Array:
    """`sfda_numba.kernel_regression` on JAX arrays."""
    arguments = _bind(_REGRESSION, positional, keywords)
    return _apply(_REGRESSION, arguments, _shared_half(arguments, "queries", "points", "values"))[0]


@accepts_times
@same_signature(_DENSITY.function)
def kernel_log_density(*positional: Any, **keywords: Any) -> jax.Array:
    """`sfda_numba.kernel_log_density` on JAX arrays. Without x64 mode, it is float32."""
    return _apply(_DENSITY, _bind(_DENSITY, positional, keywords))[0]
