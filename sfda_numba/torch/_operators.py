"""A `Rule` as a pair of ``torch.library`` operators, one for each pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._differentiable import Buffers, Gradients, Rule, Spec
from .._gpu.arrays import to_device
from .._gpu.placement import Place
from .._problems import Array
from .._signatures import Arguments

# The types of the arguments that are neither tensors nor flags.
_TYPES = {"scale": "float?", "eps": "float?", "workers": "int"}
_TYPES |= dict.fromkeys(["method", "backend", "causal"], "str")
# A schema has no unions, so a flag that may also be a string is spelt out.
_SPELT = {"False": False, "True": True}
# Small arrays, which may stay on the host beside tensors on the GPU.
_MAY_STAY = "cu_seqlens", "bandwidth", "covariance"
_RESULT_TYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name)
    for name in ("float32", "float64", "complex64", "complex128")
}


def shared_half(*inputs: Any) -> torch.dtype | None:
    """The dtype of half precision that these all have, if there is one."""
    dtypes = {x.dtype if isinstance(x, Tensor) else None for x in inputs}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None


def _to_array(x: Tensor) -> Any:
    """A tensor on the GPU stays as it is."""
    if x.is_cuda:
        return x
    x = x.detach().resolve_conj().resolve_neg()
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy()


def _to_tensor(x: Array | Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else torch.from_numpy(x)


def _as_returned(output: Tensor, values: Sequence[Any]) -> Tensor:
    """On the GPU, an operator rounds a real output to its inputs' half precision."""
    half = output.is_cuda and output.dtype == torch.float32 and shared_half(*values[:3])
    return output.to(half) if half else output


def _to_spec(x: Tensor) -> Spec:
    name = str(x.dtype).removeprefix("torch.").replace("bfloat16", "float32")
    return Spec(tuple(x.shape), np.dtype(name))


def _is_unobserved(inputs: Sequence[Any]) -> bool:
    """Whether nothing traces or transforms the call, so that it may skip the dispatcher.

    That takes longer than a step of decoding.
    """
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    return all(type(x) is Tensor and not x.is_meta for x in tensors) and not (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _one_by_one(operator: Any, info: Any, axes: Any, *values: Any) -> tuple[list[Tensor], int]:
    """The rule for ``torch.vmap``."""

    def entry(value: Any, axis: Any, number: int) -> Any:
        if isinstance(value, list):
            return [entry(*pair, number) for pair in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, number)

    calls = [operator(*entry(list(values), axes, number)) for number in range(info.batch_size)]
    return [torch.stack(results) for results in zip(*calls, strict=True)], 0


class _Forward(torch.autograd.Function):
    """An operator and its gradients, in the form that ``torch.func`` can transform.

    It also makes forward mode raise, where the operator alone would give tangents of zero.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(owner: "Operator", *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(owner.forward(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.owner = inputs[0]
        ctx.owner.remember(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        def run(saved: list[Tensor], filled: list[Tensor], *values: Any) -> Any:
            return _Backward.apply(ctx.owner, len(saved), len(filled), *saved, *filled, *values)

        return None, *ctx.owner.pull_back(ctx, cotangents, run)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(owner: "Operator", saved: int, results: int, *inputs: Any) -> tuple[Tensor, ...]:
        end = saved + results
        return tuple(owner.backward(list(inputs[:saved]), list(inputs[saved:end]), *inputs[end:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        raise NotImplementedError("sfda_numba's operators have no second derivatives")


class Operator:
    """Call it with a function's arguments by name, for a list of its results."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.defaults = rule, rule.defaults
        self.tensors = (*rule.variables, *rule.constants)
        self.names = (*self.tensors, *(name for name in rule.names if name not in self.tensors))
        types = _TYPES | dict.fromkeys(self.tensors, "Tensor?")
        parameters = ", ".join(f"{types.get(name, 'bool')} {name}" for name in self.names)

        def define(suffix: str, run: Any, fake: Any, first: str) -> Any:
            name, schema = rule.function.__name__ + suffix, f"({first}, {parameters}) -> Tensor[]"
            operator = torch.library.custom_op(
                f"sfda_numba::{name}", run, mutates_args=(), schema=schema
            )
            operator.register_fake(fake)
            operator.register_vmap(functools.partial(_one_by_one, operator))
            return operator

        self.forward = define("", self._forward, self._fake_forward, "bool saves")
        self.backward = define(
            "_backward", self._backward, self._fake_backward, "Tensor[] saved, Tensor[] cotangents"
        )
        self.forward.register_autograd(self.pull_back, setup_context=self.remember)

    def __call__(self, given: Arguments) -> list[Tensor]:
        for name, x in given.items():
            if name not in self.names:
                raise TypeError(f"got the unexpected keyword argument {name!r}")
            if name not in self.tensors and isinstance(x, Tensor) and x.requires_grad:
                raise TypeError(f"{name} requires a gradient, but has none; expected a number")
        arguments = {**self.defaults, **given}
        tensors = [x for name in self.tensors if isinstance(x := arguments[name], Tensor)]
        saves = any(x.requires_grad for x in tensors)
        gpu = next((x.device for x in tensors if x.is_cuda), None)
        if gpu is not None and arguments["backend"] == "auto":
            arguments["backend"] = "cuda"
        for name in self.tensors:
            x = arguments[name]
            if type(x) is int or isinstance(x, float):
                # On the host, its gradient would have to be waited for.
                device = None if name in _MAY_STAY else gpu
                arguments[name] = torch.full((), x, dtype=torch.float64, device=device)
            elif x is not None and not isinstance(x, Tensor):
                arguments[name] = torch.from_numpy(np.array(x))
        if "causal" in arguments:
            arguments["causal"] = str(arguments["causal"])
        inputs = saves and torch.is_grad_enabled(), *(arguments[name] for name in self.names)
        if torch.compiler.is_compiling():
            return list(self.forward(*inputs))
        if not inputs[0] and _is_unobserved(inputs):
            return self._forward(*inputs)
        return list(_Forward.apply(self, *inputs))

    def _arguments(self, values: Sequence[Any], convert: Any) -> Arguments:
        arguments = {
            name: convert(x) if isinstance(x, Tensor) else x
            for name, x in zip(self.names, values, strict=True)
        }
        if "causal" in arguments:
            arguments["causal"] = _SPELT.get(arguments["causal"], arguments["causal"])
        return arguments

    def _variables(self, values: Sequence[Any]) -> list[Tensor]:
        return [x for x in values[: len(self.rule.variables)] if x is not None]

    def _run(self, call: Callable[[Arguments, Buffers], Any], given: Arguments) -> Any:
        """Call with arrays where the tensors live, and the dtypes that the first three ask for.

        Kernels on the GPU write half precision themselves, which saves a pass over the memory.
        """
        arrays = [name for name in (*self.tensors, "cotangents") if name not in _MAY_STAY]
        place = Place.of(given, arrays, given["backend"])
        if place is None:
            return call(given, {})
        main = self.tensors[:3]
        is_half = shared_half(*(given[name] for name in main))

        def call_inside(inside: Arguments) -> Any:
            keys = (0, *main) if is_half else ()
            return call(inside, dict.fromkeys(keys, inside[main[0]].dtype))

        return place.run(call_inside, given, arrays[:-1])

    def _forward(self, saves: bool, *values: Any) -> list[Tensor]:
        outputs = self._run(
            lambda arguments, buffers: self.rule.forward(arguments, saves, buffers),
            self._arguments(values, _to_array),
        )
        first, *others = (_to_tensor(x).contiguous() for x in outputs)
        return [_as_returned(first, values), *others]

    def _fake_forward(self, saves: bool, *values: Any) -> list[Tensor]:
        results, saved = self.rule.specs(self._arguments(values, _to_spec))
        specs = results + saved if saves else results
        first, *others = (values[0].new_empty(x.shape, dtype=_RESULT_TYPES[x.dtype]) for x in specs)
        return [_as_returned(first, values), *others]

    def _backward(
        self, saved: list[Tensor], cotangents: list[Tensor], *values: Any
    ) -> list[Tensor]:
        kept, given = ([_to_array(x) for x in tensors] for tensors in (saved, cotangents))

        def call(arguments: Arguments, buffers: Buffers) -> Gradients:
            arrays = [to_device(x) for x in arguments.pop("cotangents")]
            return self.rule.gradients(arguments, kept, arrays, buffers)

        gradients = self._run(call, self._arguments(values, _to_array) | {"cotangents": given})
        pairs = zip(gradients.values(), self._variables(values), strict=True)
        return [_to_tensor(gradient).to(x.device, x.dtype) for gradient, x in pairs]

    def _fake_backward(self, _saved: Any, _cotangents: Any, *values: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in self._variables(values)]

    def remember(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        values = inputs[1:]
        ctx.results, _ = self.rule.specs(self._arguments(values, _to_spec))
        ctx.options = values[len(self.tensors) :]
        ctx.save_for_backward(*values[: len(self.tensors)], *output[len(ctx.results) :])
        ctx.mark_non_differentiable(*output[len(ctx.results) :])
        ctx.set_materialize_grads(False)

    def pull_back(
        self, ctx: Any, cotangents: Sequence[Tensor | None], run: Any = None
    ) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        tensors, saved = kept[: len(self.tensors)], kept[len(self.tensors) :]
        filled = [
            tensors[0].new_zeros((), dtype=_RESULT_TYPES[dtype]).expand(shape) if x is None else x
            for x, (shape, dtype) in zip(cotangents, ctx.results, strict=False)
        ]
        found = iter((run or self.backward)(list(saved), filled, *tensors, *ctx.options))
        variables = tensors[: len(self.rule.variables)]
        gradients = [None if x is None else next(found) for x in variables]
        return None, *gradients, *[None] * (len(self.names) - len(variables))
