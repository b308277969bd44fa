"""A `Rule`'s two passes on tensors, independent of autograd and tracing."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._backends import backend_named
from .._core.arrays import BFLOAT16, to_device
from .._core.differentiation import Buffers, Rule, Spec
from .._core.problems import Array
from .._core.rounding import check_fits
from .._core.signatures import Arguments
from .._gpu.placement import Place, replayed
from ._threads import default_workers

_Call: TypeAlias = Callable[[Arguments, Buffers], Sequence[Array]]

#: Small arrays, which may stay on the host beside tensors on the GPU.
MAY_BE_ON_HOST = "cu_seqlens", "bandwidth", "covariance"

# A schema has no unions, so a flag that may also be a string is passed as a string.
_FLAG_NAMES = {"False": False, "True": True}
_HALVES = torch.float16, torch.bfloat16
_RESULT_TYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name)
    for name in ("float32", "float64", "complex64", "complex128")
}


def at_least_single(x: Tensor) -> Tensor:
    """`x` in at least single precision."""
    return x if x.dtype == torch.float32 else x.to(torch.promote_types(x.dtype, torch.float32))


def _shared_half(values: Sequence[Any]) -> torch.dtype | None:
    """The dtype of half precision that the first three all have, if there is one."""
    dtype = getattr(values[0], "dtype", None)
    if dtype not in _HALVES:
        return None
    second, third = getattr(values[1], "dtype", None), getattr(values[2], "dtype", None)
    return dtype if dtype == second == third else None


def _rounded(outputs: list[Tensor], half: torch.dtype | None) -> list[Tensor]:
    """The results, with the first in the inputs' half precision, if it is real and single."""
    if half and outputs[0].dtype == torch.float32:
        outputs[0] = outputs[0].to(dtype=half)
    return outputs


def to_array(x: Tensor) -> Any:
    """A view of a tensor on the host. One on the GPU stays as it is."""
    if x.is_cuda:
        return x
    if x.dtype is torch.bfloat16:
        return x.resolve_neg().view(torch.int16).numpy().view(BFLOAT16)
    return x.numpy(force=True)


def _to_wide_array(x: Tensor) -> Any:
    """The same with no bfloat16 on the host. PyTorch converts it faster than NumPy does."""
    return to_array(x.float() if x.dtype is torch.bfloat16 and not x.is_cuda else x)


def to_tensor(x: Array | Tensor) -> Tensor:
    if not isinstance(x, np.ndarray):
        return x
    if x.dtype == BFLOAT16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def _to_spec(x: Tensor) -> Spec:
    name = str(x.dtype).removeprefix("torch.").replace("bfloat16", "float32")
    return Spec(tuple(x.shape), np.dtype(name))


class Passes:
    """Each pass ends with the `values` of the function's arguments, in the order of `names`.

    The `tensors` come first, and each is a tensor or None. The `variables` are the first of those.
    If the rule `is_asynchronous`, its unchecked calls never wait for the GPU, and are replayed.
    """

    def __init__(self, rule: Rule, is_asynchronous: bool) -> None:
        self.rule, self.variables = rule, rule.variables
        self.tensors = (*rule.variables, *rule.constants)
        options = tuple(name for name in rule.names if name not in self.tensors)
        self.names, self.options = self.tensors + options, frozenset(options)
        self.is_asynchronous, self._check_values = is_asynchronous, self.names.index("check_values")

    def may_wait(self, values: Sequence[Any]) -> bool:
        return not self.is_asynchronous or values[self._check_values] is not False

    def forward(self, saves: bool, *values: Any) -> list[Tensor]:
        def call(arguments: Arguments, buffers: Buffers) -> Sequence[Array]:
            return self.rule.forward(arguments, saves, buffers)

        outputs, half = self._run(call, saves, values), _shared_half(values)
        # If the kernels have written half precision, the rule has checked it.
        is_on_host = isinstance(output := outputs[0], np.ndarray)
        if half and is_on_host and values[self._check_values] and output.dtype.char == "f":
            check_fits(output, half, torch.finfo)
        return _rounded([to_tensor(x).contiguous() for x in outputs], half)

    def fake_forward(self, saves: bool, *values: Any) -> list[Tensor]:
        results, saved = self.rule.specs(self._arguments(values, _to_spec))
        specs = results + saved if saves else results
        outputs = [values[0].new_empty(x.shape, dtype=_RESULT_TYPES[x.dtype]) for x in specs]
        return _rounded(outputs, _shared_half(values))

    def backward(
        self, saved: list[Tensor], cotangents: list[Tensor], wanted: str, *values: Any
    ) -> list[Tensor]:
        """The gradients of the `wanted` variables, whose names are separated by spaces."""
        kept, names = list(map(to_array, saved)), wanted.split()
        given = [
            to_array(x if x.is_cuda or self.rule.takes_half else at_least_single(x))
            for x in cotangents
        ]

        def call(arguments: Arguments, buffers: Buffers) -> Sequence[Array]:
            xp = backend_named(arguments["backend"]).xp
            arrays = [to_device(x, xp) for x in arguments.pop("cotangents")]
            return list(self.rule.gradients(arguments, kept, arrays, buffers, names).values())

        gradients = self._run(call, ("backward", wanted), values, given)
        pairs = zip(gradients, self._named(wanted, values), strict=True)
        return [to_tensor(gradient).to(x.device, x.dtype) for gradient, x in pairs]

    def fake_backward(
        self, _saved: Any, _cotangents: Any, wanted: str, *values: Any
    ) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in self._named(wanted, values)]

    def _named(self, names: str, values: Sequence[Any]) -> list[Tensor]:
        return [values[self.names.index(name)] for name in names.split()]

    def _arguments(self, values: Sequence[Any], convert: Callable[[Tensor], Any]) -> Arguments:
        arguments = dict(zip(self.names, values, strict=True))
        for name in self.tensors:
            if arguments[name] is not None:
                arguments[name] = convert(arguments[name])
        if arguments["workers"] is None:
            arguments["workers"] = default_workers()
        if "causal" in arguments:
            arguments["causal"] = _FLAG_NAMES.get(arguments["causal"], arguments["causal"])
        return arguments

    def _run(
        self, call: _Call, name: Hashable, values: Sequence[Any], cotangents: Sequence[Any] = ()
    ) -> Sequence[Any]:
        """Call with arrays where the tensors live. The `name` tells the passes apart."""
        if self.may_wait(values):
            return self._run_afresh(call, values, cotangents)

        def trace(inside: list[Any]) -> Sequence[Array]:
            arguments = self._arguments(inside[: len(values)], lambda x: x)
            arguments |= {"cotangents": inside[len(values) :]} if cotangents else {}
            return call(arguments, self._buffers(values, arguments))

        def run() -> Sequence[Any]:
            return self._run_afresh(call, values, cotangents)

        return replayed((self, name), (*values, *cotangents), run, trace)

    def _run_afresh(
        self, call: _Call, values: Sequence[Any], cotangents: Sequence[Any]
    ) -> Sequence[Any]:
        more = {"cotangents": cotangents} if cotangents else {}
        convert = to_array if self.rule.takes_half else _to_wide_array
        given: Arguments = self._arguments(values, convert) | more
        on_gpu = [x for x in values[: len(self.tensors)] if x is not None and x.is_cuda]
        if not on_gpu and backend_named(given["backend"]).xp is np:
            return call(given, self._buffers(values, given) if self.rule.takes_half else {})
        arrays = [name for name in self.tensors if name not in MAY_BE_ON_HOST]
        place = Place.of(given, [*arrays, *more], given["backend"])
        assert place is not None

        def call_inside(inside: Arguments) -> Sequence[Array]:
            return call(inside, self._buffers(values, inside) if on_gpu else {})

        return list(place.run(call_inside, given, arrays))

    def _buffers(self, values: Sequence[Any], inside: Arguments) -> Buffers:
        """Kernels that write half precision themselves save a pass over memory."""
        main = self.tensors[:3]
        return dict.fromkeys((0, *main), inside[main[0]].dtype) if _shared_half(values) else {}


class HostPasses(Passes):
    """Those of a rule that runs only on the host, with results in its first argument's dtype."""

    def forward(self, saves: bool, *values: Any) -> list[Tensor]:
        outputs = self.rule.forward(self._arguments(values, to_array), saves, {})
        return list(map(to_tensor, outputs))

    def fake_forward(self, saves: bool, *values: Any) -> list[Tensor]:
        results, _ = self.rule.specs(self._arguments(values, _to_spec))
        return [values[0].new_empty(x.shape) for x in results]
