"""A `Rule` as a pair of ``torch.library`` operators, one for each pass."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._differentiable import Rule, Spec
from .._problems import Array
from .._signatures import Arguments

# The types of the arguments that are neither tensors nor flags.
_TYPES = {"scale": "float?", "eps": "float?", "workers": "int"}
_TYPES |= dict.fromkeys(["method", "backend", "causal"], "str")
# A schema has no unions, so a flag that may also be a string is spelt out.
_SPELT = {"False": False, "True": True}
_RESULT_TYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name)
    for name in ("float32", "float64", "complex64", "complex128")
}


def _to_numpy(x: Tensor) -> Array:
    x = x.detach().resolve_conj().resolve_neg()
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy()


def _to_spec(x: Tensor) -> Spec:
    name = str(x.dtype).removeprefix("torch.").replace("bfloat16", "float32")
    return Spec(tuple(x.shape), np.dtype(name))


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
        saves = False
        for name in self.tensors:
            x = arguments[name]
            if isinstance(x, Tensor):
                saves = saves or x.requires_grad
            elif isinstance(x, float):
                arguments[name] = torch.tensor(x, dtype=torch.float64)
            elif x is not None:
                arguments[name] = torch.from_numpy(np.array(x))
        if "causal" in arguments:
            arguments["causal"] = str(arguments["causal"])
        inputs = saves and torch.is_grad_enabled(), *(arguments[name] for name in self.names)
        if torch.compiler.is_compiling():
            return list(self.forward(*inputs))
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

    def _forward(self, saves: bool, *values: Any) -> list[Tensor]:
        outputs = self.rule.forward(self._arguments(values, _to_numpy), saves, {})
        return [torch.from_numpy(x).contiguous() for x in outputs]

    def _fake_forward(self, saves: bool, *values: Any) -> list[Tensor]:
        results, saved = self.rule.specs(self._arguments(values, _to_spec))
        specs = results + saved if saves else results
        return [values[0].new_empty(shape, dtype=_RESULT_TYPES[dtype]) for shape, dtype in specs]

    def _backward(
        self, saved: list[Tensor], cotangents: list[Tensor], *values: Any
    ) -> list[Tensor]:
        kept, given = ([_to_numpy(x) for x in tensors] for tensors in (saved, cotangents))
        gradients = self.rule.gradients(self._arguments(values, _to_numpy), kept, given, {})
        pairs = zip(gradients.values(), self._variables(values), strict=True)
        return [torch.from_numpy(gradient).to(x.dtype) for gradient, x in pairs]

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
