"""What the ``*_vjp`` functions, and the PyTorch and JAX operators, need of a function."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from .arguments import NUMERIC, REAL, as_operand, as_stored
from .arrays import namespace, snapshots, stretched, to_device, unstretched
from .problems import Array
from .signatures import Arguments, bind, signature

Gradients: TypeAlias = dict[str, Array]
#: Contiguous arrays that the caller already has for results, by position, or gradients, by name.
#: An entry may instead be the half-precision dtype that the caller would round to.
Buffers: TypeAlias = Mapping[Any, Array | np.dtype[Any]]
#: The names of the variables whose gradients are asked for.
Wanted: TypeAlias = Collection[str]
Pullback: TypeAlias = Callable[..., Gradients]


class Spec(NamedTuple):
    """An array without its data. Its sizes may be symbolic."""

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]


class Rule(NamedTuple):
    """A function's two passes, which share nothing but arrays.

    Each is given `Buffers`, in which it may build what it returns.
    """

    function: Callable[..., Any]
    #: The arguments that are arrays and have gradients, and the other arrays.
    variables: tuple[str, ...]
    constants: tuple[str, ...]
    #: The results, and then whatever is saved for `backward` if the flag asks for that.
    forward: Callable[[Arguments, bool, Buffers], Sequence[Array]]
    #: Those results and those saved arrays, from arguments whose arrays are `Spec`.
    specs: Callable[[Arguments], tuple[list[Spec], list[Spec]]]
    #: From what was saved, if anything, and the cotangents, gradients for `like_argument`.
    #: Only those that are wanted need to be there, or to be right.
    backward: Callable[[Arguments, Sequence[Array], Sequence[Array], Buffers, Wanted], Gradients]
    #: Whether its kernels read and write half precision on the host, as well as on the GPU.
    takes_half: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(signature(self.function).parameters)

    @property
    def defaults(self) -> Arguments:
        parameters = signature(self.function).parameters.values()
        return {x.name: x.default for x in parameters if x.default is not x.empty}

    def bind(self, *positional: Any, **keywords: Any) -> Arguments:
        return bind(self.function, positional, keywords)

    def gradients(
        self,
        arguments: Arguments,
        saved: Sequence[Array],
        cotangents: Sequence[Array],
        buffers: Buffers,
        wanted: Wanted,
    ) -> Gradients:
        """One for each wanted variable, in its shape and, if it can be, its dtype."""
        found = self.backward(arguments, saved, cotangents, buffers, wanted) if wanted else {}
        with np.errstate(over="ignore", under="ignore"):
            return {
                name: like_argument(found[name], as_stored(name, arguments[name]))
                for name in wanted
            }

    def vjp(
        self,
        arguments: Arguments,
        names: Sequence[str],
        checksum: Callable[[Array], bytes],
        **overwritten: Array,
    ) -> tuple[Any, Pullback]:
        """Call the function, whose results have these names, and keep its arguments.

        The caller passes copies of those that the function overwrites. Other NumPy arrays are only
        watched for changes by their `checksum`, which takes no memory. The rest are copied: a
        checksum on the GPU would have to be waited for.
        """
        outputs = self.forward(arguments, True, {})
        watched = {
            name: x
            for name, x in arguments.items()
            if isinstance(x, np.ndarray) and not x.dtype.hasobject and name not in overwritten
        }
        uncopied, before = watched | overwritten, _fingerprints(watched, checksum)
        kept = snapshots(arguments | dict.fromkeys(uncopied)) | uncopied
        results, saved = outputs[: len(names)], outputs[len(names) :]
        specs, xp = [Spec(x.shape, x.dtype) for x in results], namespace(results[0])
        given = [name for name in self.variables if arguments[name] is not None]

        def pullback(
            *cotangents: ArrayLike | None, wrt: str | Iterable[str] | None = None
        ) -> Gradients:
            if not 0 < len(cotangents) <= len(names):
                raise TypeError(
                    f"the pullback got {len(cotangents)} cotangents; expected one for each of "
                    f"{', '.join(names)}, of which all but the first are optional"
                )
            if (now := _fingerprints(watched, checksum)) != before:
                name = next(name for name in now if now[name] != before[name])
                raise RuntimeError(
                    f"{name} has changed since the call that made this pullback; change a copy of "
                    "it instead, or run the pullback first"
                )
            arrays = [
                _cotangent(name, spec, x, xp)
                for name, spec, x in zip_longest(names, specs, cotangents)
            ]
            return self.gradients(kept, saved, arrays, {}, _chosen(wrt, given))

        return (tuple(results) if len(names) > 1 else results[0]), pullback


def _chosen(wrt: str | Iterable[str] | None, given: list[str]) -> list[str]:
    if wrt is None:
        return given
    names = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
    for name in names:
        if not (isinstance(name, str) and name in given):
            raise ValueError(
                f"wrt has {name!r}; expected the names of arguments that were given and have "
                f"gradients: {', '.join(given)}"
            )
    return [name for name in given if name in names]


def _fingerprints(
    arrays: dict[str, Array], checksum: Callable[[Array], bytes]
) -> dict[str, tuple[tuple[int, ...], bytes]]:
    return {
        name: (x.shape, checksum(unstretched(x) if 0 in x.strides else x))
        for name, x in arrays.items()
    }


def buffer_or_new(
    buffers: Buffers,
    key: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    xp: Any,
    zeroed: bool = False,
) -> Array:
    """The caller's buffer if it fits, or else a new array."""
    buffer = buffers.get(key)
    if isinstance(buffer, np.dtype):
        dtype = dtype if dtype.kind == "c" else buffer
        buffer = None
    if buffer is None or (buffer.size, buffer.dtype) != (math.prod(shape), dtype):
        return cast(Array, (xp.zeros if zeroed else xp.empty)(shape, dtype))
    return buffer.reshape(shape)


def _cotangent(name: str, spec: Spec, value: ArrayLike | None, xp: Any) -> Array:
    if value is None:
        return np.broadcast_to(xp.zeros((), spec.dtype), spec.shape)
    name = f"the cotangent of {name}"
    array = as_operand(name, value, NUMERIC if spec.dtype.kind == "c" else REAL)
    if array.shape not in (spec.shape, ()):
        raise ValueError(f"{name} has shape {array.shape}; expected {spec.shape} or a scalar")
    return stretched(to_device(array, xp), spec.shape)


def summed_to(array: Array, shape: tuple[int, ...]) -> Array:
    """The sum over the axes that broadcasting an array of this shape would add or stretch."""
    padded = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != array.shape[axis])
    if axes:
        array = array.sum(axis=axes, dtype=np.promote_types(array.dtype, float)).astype(array.dtype)
    return array.reshape(shape)


def like_argument(gradient: Array, argument: Array) -> Array:
    """A gradient in its argument's shape and dtype, summed over any axes that were broadcast."""
    if gradient.size != argument.size or not argument.size:
        gradient = summed_to(gradient, argument.shape)
    if argument.dtype.kind != "c":
        gradient = gradient.real
    # A bfloat16 argument gets float32, unless its gradient is in half precision already.
    char = argument.dtype.char.replace("E", "f" if gradient.itemsize > 2 else "")
    dtype = char if char in ("f", "d", "F", "D") else gradient.dtype
    return cast(
        Array, namespace(gradient).asarray(gradient.reshape(argument.shape), dtype, order="C")
    )
