"""A `Rule` as a pair of ``torch.library`` operators, one for each pass."""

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
    return (
        (x.float() if x.dtype == torch.bfloat16 else x)
        .detach()
        .resolve_conj()
        .resolve_neg()
        .numpy()
    )


def _to_spec(x: Tensor) -> Spec:
    name = str(x.dtype).removeprefix("torch.").replace("bfloat16", "float32")
    return Spec(tuple(x.shape), np.dtype(name))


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
            return operator

        self.forward = define("", self._forward, self._fake_forward, "bool saves")
        self.backward = define(
            "_backward", self._backward, self._fake_backward, "Tensor[] saved, Tensor[] cotangents"
        )
        self.forward.register_autograd(self._pull_back, setup_context=self._remember)

    def __call__(self, given: Arguments) -> list[Tensor]:
        for name in given:
            if name not in self.names:
                raise TypeError(f"got the unexpected keyword argument {name!r}")
        arguments = {**self.defaults, **given}
        saves = False
        for name in self.tensors:
            x = arguments[name]
            if isinstance(x, Tensor):
                saves = saves or x.requires_grad
            elif x is not None:  # Python's numbers keep their precision
                is_real = name in self.rule.variables and not isinstance(x, np.ndarray)
                arguments[name] = torch.tensor(x, dtype=torch.float64 if is_real else None)
        if "causal" in arguments:
            arguments["causal"] = str(arguments["causal"])
        saves = saves and torch.is_grad_enabled()
        results: list[Tensor] = self.forward(saves, *(arguments[name] for name in self.names))
        return results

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

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        values = inputs[1:]
        ctx.results, saved = self.rule.specs(self._arguments(values, _to_spec))
        if saved and not inputs[0]:
            raise RuntimeError("saves is False, but the operator's inputs require gradients")
        ctx.options = values[len(self.tensors) :]
        ctx.save_for_backward(*values[: len(self.tensors)], *output[len(ctx.results) :])
        ctx.mark_non_differentiable(*output[len(ctx.results) :])
        ctx.set_materialize_grads(False)

    def _pull_back(self, ctx: Any, cotangents: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        tensors, saved = kept[: len(self.tensors)], kept[len(self.tensors) :]
        filled = [
            tensors[0].new_zeros((), dtype=_RESULT_TYPES[dtype]).expand(shape) if x is None else x
            for x, (shape, dtype) in zip(cotangents, ctx.results, strict=False)
        ]
        found = iter(self.backward(list(saved), filled, *tensors, *ctx.options))
        variables = tensors[: len(self.rule.variables)]
        gradients = [None if x is None else next(found) for x in variables]
        return None, *gradients, *[None] * (len(self.names) - len(variables))
