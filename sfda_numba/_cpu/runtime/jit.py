"""The decorators that compile kernels. Nothing is compiled until a kernel is first called.

`numba.njit` optimises each function and turns it into machine code, and then does both again in
every caller. Here a `kernel` and its steps are optimised once, as a whole program, which takes a
third of the time and lets LLVM drop the fields of a named tuple that a step doesn't use.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from ..._core.forks import hold_across_fork
from ..._core.progress import notice_if_slow
from .arguments import Signature, types_of
from .cache import KernelCache

_F = TypeVar("_F", bound=Callable[..., Any])

#: Common values of a kernel's `variants`.
REAL_DTYPES = np.dtype(np.float32), np.dtype(np.float64)
ALL_DTYPES = *REAL_DTYPES, np.dtype(np.complex64), np.dtype(np.complex128)

#: The name of every variant of the kernels that have been imported.
DECLARED: set[str] = set()
#: The variants that this process has run, and whether each is in the cache on disk.
LOADED: dict[str, bool] = {}

#: What a terminal shows once a compilation has taken `_NOTICE_SECONDS`, if anything.
notice: str | None = "sfda_numba is compiling a kernel; `python -m sfda_numba` compiles them all"
_NOTICE_SECONDS = 2

hold_across_fork(global_compiler_lock)


def step(function: _F) -> _F:
    """Make a function callable from kernels, with positional arguments."""
    return _register(function, "noinline")


def inline(function: _F) -> _F:
    """Like `step`, but part of its caller, so that tiles stay in registers across the call."""
    return _register(function, "alwaysinline")


def complex_step(function: _F) -> _F:
    """Like `step`, for a function that is reached only when its first argument is a complex view.

    Numba types both sides of a branch, so for a real view this compiles to nothing.
    """
    return _register(function, "noinline", lambda view: isinstance(view.dtype, types.Complex))


def single_step(function: _F) -> _F:
    """Like `complex_step`, for a function whose first argument must be a view of float32."""
    return _register(function, "noinline", lambda view: view.dtype == types.float32)


def kernel(
    key: Callable[..., Any] | None = None, variants: Iterable[Hashable] = (None,)
) -> Callable[[_F], _F]:
    """Compile an entry point that releases the GIL and is cached on disk.

    It takes scalars, arrays and named tuples of them. Arrays arrive as views, and unless they
    are annotated as `AnyView` their last axis must be contiguous.

    A kernel whose types vary needs a `key`: a cheap function of the arguments, for each value of
    which it is compiled once. An array or `Constant` that doesn't match the compiled variant raises
    `TypeError`. `variants` lists all the values of `key`, so that ``python -m sfda_numba`` knows
    when it has compiled them all.
    """

    def decorate(function: _F) -> _F:
        name = f"{function.__module__}.{function.__name__}"
        names = {x: name if x is None else f"{name}[{x}]" for x in variants}
        DECLARED.update(names.values())
        programs: dict[Any, Any] = {}

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            variant = key(*arguments) if key else None
            if variant not in programs:
                assert variant in names, f"{variant} is not among the variants of {name}"
                with global_compiler_lock:
                    signature = types_of(arguments, function)
                    programs[variant], LOADED[names[variant]] = _program(function, signature)
            if numba.config.BOUNDSCHECK:  # compare the types of the scalars too
                assert programs[variant].signature.args == types_of(arguments, function)
            return programs[variant].entry_point(*arguments)

        return cast(_F, call)

    return decorate


def _register(function: _F, inlining: str, applies: Callable[[Any], bool] | None = None) -> _F:
    """Teach Numba to call `function`, as a no-op if `applies` rejects its first argument."""

    @functools.cache
    def fragment(signature: Signature) -> Any:
        if applies and not applies(signature[0]):
            return None
        result = _compile(function, signature, _Fragment)
        result.library.get_function(result.fndesc.mangled_name).add_function_attribute(inlining)
        return result

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Signature, keywords: Any) -> Any:
            signature = tuple(map(types.unliteral, arguments))
            result = fragment(signature)
            return result.signature if result else types.none(*signature)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = fragment(signature.args)
        if not result:
            return context.get_dummy_value()
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(emit)
    return function


@functools.cache
def _program(function: Callable[..., Any], signature: Signature) -> tuple[Any, bool]:
    """The compiled kernel, and whether it is in the cache on disk."""
    try:
        cache = KernelCache(function, _source_digest())
    except RuntimeError:  # there is no folder to write to
        return _compile_program(function, signature), False
    result = cache.load_overload(signature, cpu_target.target_context)
    if result is None:
        result = _compile_program(function, signature)
        try:
            cache.save_overload(signature, result)
        except OSError:
            return result, False
    return result, True


def _compile_program(function: Callable[..., Any], signature: Signature) -> Any:
    with notice_if_slow(notice, _NOTICE_SECONDS):
        return _compile(function, signature, _Program)


def _compile(function: Callable[..., Any], signature: Signature, library_type: Any) -> Any:
    flags = compiler.Flags()
    flags.nrt = False  # kernels allocate nothing
    flags.error_model = "numpy"  # division by zero follows IEEE 754
    flags.no_cfunc_wrapper = flags.release_gil = True
    flags.no_compile = flags.no_cpython_wrapper = library_type is _Fragment
    context = cpu_target.target_context
    library = library_type(context.codegen(), function.__qualname__)
    library.enable_object_caching()
    result = compiler.compile_extra(
        cpu_target.typing_context, context, function, signature, None, flags, {}, library
    )
    if library_type is _Program and isinstance(result.signature.return_type, types.BaseNamedTuple):
        # Numba would run Python to build it, and crash if Ctrl-C had come during the kernel.
        raise TypeError(f"{function.__name__} returns a named tuple; expected a plain one")
    return result


class _Fragment(JITCodeLibrary):
    """A step's LLVM IR, left unoptimised until it is linked into a kernel."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Program(JITCodeLibrary):
    """A kernel, linked with its steps."""

    _optimize_functions = _Fragment._optimize_functions

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = llvm.Linkage.internal
        # The kernels are vectorised and tiled already, and most of their loops are short.
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization = options.loop_unrolling = options.slp_vectorization = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
