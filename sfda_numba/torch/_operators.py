"""A `Rule` as pairs of ``torch.library`` operators, and the ways to call them.

The dispatcher takes longer than a step of decoding, so only a call that is being compiled, traced
or transformed goes through it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._core.arguments import as_array
from .._core.differentiation import Rule
from .._core.signatures import Arguments
from .._cpu.runtime import replay
from ..softmax._coordinates import COORDINATES, as_coordinates, inexact_integers
from ._observers import has_observer, is_profiling, may_have_tangents
from ._passes import MAY_BE_ON_HOST, Passes

# The types of the arguments that are neither tensors nor flags.
_TYPES = {"scale": "float?", "eps": "float?", "workers": "int?", "activation": "str?"}
_TYPES |= dict.fromkeys(["method", "backend", "causal"], "str")
_PLAIN = Tensor, torch.nn.Parameter


def is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing traces or transforms a call on these."""
    if torch.compiler.is_compiling() or has_observer():
        return False
    for x in tensors:
        if type(x) not in _PLAIN or x.is_meta:
            return False
    return not may_have_tangents() or all(unpack_dual(x).tangent is None for x in tensors)


def profiled(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it under an operator's name in ``torch.profiler``, as the dispatcher would."""
    if not is_profiling():  # a label would take some microseconds all the same
        return function(*arguments)
    with torch.profiler.record_function(f"sfda_numba::{name}"):
        return function(*arguments)


def _as_option(name: str, x: Tensor) -> Any:
    """A tensor that is given for a number, as the dispatcher would read it."""
    if x.requires_grad:
        raise TypeError(f"{name} requires a gradient, but has none; expected a number")
    return x if x.ndim or torch.compiler.is_compiling() else x.item()


def _as_tensor(name: str, x: Any) -> Tensor:
    """A copy of a list or an array, read as the NumPy functions read it."""
    if is_compiled_in(x):
        return torch.from_numpy(np.array(x))
    array = as_coordinates(name, x) if name in COORDINATES else as_array(name, x)
    if array.dtype.char == "g" and getattr(x, "dtype", None) != array.dtype:
        raise inexact_integers(name)
    return torch.from_numpy(np.array(array))


def _requires_grad(x: Any) -> bool:
    """Whether any tensor in these nested lists does."""
    if isinstance(x, list | tuple):
        return any(_requires_grad(part) for part in x if type(part) is not float)
    return isinstance(x, Tensor) and x.requires_grad


def _stacked(name: str, x: Any) -> Tensor:
    """One tensor from nested lists, through which gradients reach the tensors in them."""
    if isinstance(x, list | tuple):
        return torch.stack([_stacked(name, part) for part in x])
    return x if isinstance(x, Tensor) else _as_tensor(name, x)


def is_compiled_in(x: Any) -> bool:
    """Whether ``torch.compile`` is tracing these plain numbers. It can't read an array's dtype."""
    return torch.compiler.is_compiling() and _is_traceable(x)


def _is_traceable(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return all(map(_is_traceable, x))
    if isinstance(x, np.timedelta64):
        return False
    if type(x) is int:
        return abs(x) <= 2**53  # a float beside a larger one would round it
    return type(x) in (np.ndarray, bool, float) or isinstance(x, Tensor | np.generic)


def _one_by_one(operator: Any, info: Any, axes: Any, *values: Any) -> tuple[list[Tensor], int]:
    """The rule for ``torch.vmap``."""

    def entry(value: Any, axis: Any, number: int) -> Any:
        if isinstance(value, list):
            return [entry(*pair, number) for pair in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, number)

    if not info.batch_size:
        raise ValueError("torch.vmap was given a batch of size 0; expected at least one entry")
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


class _Direct(torch.autograd.Function):
    """The same for an unobserved call. With `setup_context`, `apply` would inspect a signature."""

    @staticmethod
    def forward(ctx: Any, owner: "Operator", *inputs: Any) -> tuple[Tensor, ...]:
        replay.refuse()
        output = tuple(profiled(owner.name, owner.passes.forward, *inputs))
        _Forward.setup_context(ctx, (owner, *inputs), output)
        return output

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        if torch.is_grad_enabled() or not is_unobserved([x for x in cotangents if x is not None]):
            return _Forward.backward(ctx, *cotangents)
        run = functools.partial(profiled, f"{ctx.owner.name}_backward", ctx.owner.passes.backward)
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
    """Call it with a function's arguments by name, for its results, which are at most `results`."""

    def __init__(
        self,
        rule: Rule,
        results: int,
        is_asynchronous: bool = False,
        suffix: str = "",
        kind: type[Passes] = Passes,
    ) -> None:
        self.passes = passes = kind(rule, is_asynchronous)
        self.results, self.defaults = results, dict.fromkeys(passes.names) | rule.defaults
        self.defaults["workers"] = None  # read when the call runs, so that no graph records it
        types = _TYPES | dict.fromkeys(passes.tensors, "Tensor?")
        parameters = ", ".join(f"{types.get(name, 'bool')} {name}" for name in passes.names)

        def define(name: str, run: Any, fake: Any, first: str, tags: list[torch.Tag]) -> Any:
            schema = f"({first}, {parameters}) -> Tensor[]"
            operator = torch.library.custom_op(
                f"sfda_numba::{name}", run, mutates_args=(), schema=schema, tags=tags
            )
            operator.register_fake(fake)
            operator.register_vmap(functools.partial(_one_by_one, operator))
            return operator

        def define_both(name: str, *tags: torch.Tag) -> tuple[Any, Any]:
            forward = define(name, passes.forward, passes.fake_forward, "bool saves", [*tags])
            forward.register_autograd(self.pull_back, setup_context=self.remember)
            first = "Tensor[] saved, Tensor[] cotangents, str wanted"
            return forward, define(
                f"{name}_backward", passes.backward, passes.fake_backward, first, [*tags]
            )

        # A tag applies to all of an operator's calls, so those that CUDA graphs can capture get
        # operators of their own.
        self.name = name = rule.function.__name__ + suffix
        self._waiting = define_both(name, torch.Tag.cudagraph_unsafe)
        self._capturable = define_both(f"{name}_async") if is_asynchronous else self._waiting

    def forward(self, saves: bool, *values: Any) -> Any:
        return self._operators(values)[0](saves, *values)

    def backward(
        self, saved: list[Tensor], cotangents: list[Tensor], wanted: str, *values: Any
    ) -> Any:
        return self._operators(values)[1](saved, cotangents, wanted, *values)

    def _operators(self, values: Sequence[Any]) -> tuple[Any, Any]:
        """A tensor on the host would have to be copied, which a graph can't capture either."""
        on_gpu = [x.is_cuda for x in values[: len(self.passes.tensors)] if x is not None]
        return (
            self._waiting if self.passes.may_wait(values) or False in on_gpu else self._capturable
        )

    def __call__(
        self, given: Arguments, check: Callable[[], None] | None = None
    ) -> Sequence[Tensor]:
        """The `check` runs first if the tensors have memory of their own to look at."""
        values, tensors = self._values(given)
        saves = torch.is_grad_enabled() and True in [x.requires_grad for x in tensors]
        outputs: Sequence[Tensor]
        if torch.compiler.is_compiling():
            outputs = self.forward(saves, *values)
        elif not is_unobserved(tensors):
            outputs = _Forward.apply(self, saves, *values)
        else:
            if check:
                check()
            outputs = (
                _Direct.apply(self, True, *values)
                if saves
                else profiled(self.name, self.passes.forward, False, *values)
            )
        return outputs[: self.results]

    def _values(self, given: Arguments) -> tuple[list[Any], list[Tensor]]:
        """Every argument as the schema has it, and the tensors among them."""
        arguments = {**self.defaults, **given}
        tensors, others, gpu = [], [], None
        for name, x in given.items():
            if name not in self.defaults:
                raise TypeError(f"got the unexpected keyword argument {name!r}")
            if name in self.passes.options:
                if isinstance(x, Tensor):
                    arguments[name] = _as_option(name, x)
            elif isinstance(x, Tensor):
                tensors.append(x)
                if gpu is None and x.is_cuda:
                    gpu = x.device
            elif x is not None:
                others.append(name)
        for name in others:
            if isinstance(x := arguments[name], float) or (type(x) is int and abs(x) <= 2**53):
                # On the host, its gradient would have to be waited for.
                device = None if name in MAY_BE_ON_HOST else gpu
                arguments[name] = torch.full((), x, dtype=torch.float64, device=device)
            elif _requires_grad(x):
                arguments[name] = _stacked(name, x)
                tensors.append(arguments[name])
            else:
                arguments[name] = _as_tensor(name, x)
        if gpu is not None and arguments["backend"] == "auto":
            arguments["backend"] = "cuda"
        if "causal" in arguments:
            arguments["causal"] = str(arguments["causal"])
        return list(arguments.values()), tensors

    def remember(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        end, saved = 1 + len(self.passes.tensors), output[self.results :]
        ctx.results = [(x.shape, x.dtype) for x in output[: self.results]]
        ctx.options = inputs[end:]
        ctx.save_for_backward(*inputs[1:end], *saved)
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)

    def pull_back(
        self, ctx: Any, cotangents: Sequence[Tensor | None], run: Any = None
    ) -> tuple[Tensor | None, ...]:
        kept, count = ctx.saved_tensors, len(self.passes.tensors)
        tensors, saved = kept[:count], kept[count:]
        filled = [
            tensors[0].new_zeros((), dtype=dtype).expand(shape) if x is None else x
            for x, (shape, dtype) in zip(cotangents, ctx.results, strict=False)
        ]
        names, needs = self.passes.names, ctx.needs_input_grad[-len(self.passes.names) :]
        wanted = list(itertools.compress(self.passes.variables, needs))
        found = (run or self.backward)(
            list(saved), filled, " ".join(wanted), *tensors, *ctx.options
        )
        return None, *map(dict(zip(wanted, found, strict=True)).get, names)
