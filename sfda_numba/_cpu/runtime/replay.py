"""Repeating a short call with none of its checks and planning.

Those depend only on a call's signature: its options, and its arrays' layouts. Once a signature has
come a few times, a call with it is watched. If it makes a single launch, on the caller's own arrays
and on those that it returns, then later calls only allocate, fill in addresses and launch.

Only launches that go through `run` count. Code that leads to one must `refuse` if it reads an
array's values, unless the kernel would flag an error wherever that makes a difference. A replay has
none of that code's other effects either, such as its entry in a report of softmax plans.
"""

import collections
import contextvars
import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..._core.forks import run_in_child
from ..._core.overlap import overlapping_gaps
from ..._core.problems import Array
from ..._core.signatures import call_key
from ..._core.workers import worker_count
from . import threads
from .recording import Launch, Recording, address_of

_F = TypeVar("_F", bound=Callable[..., Any])

# The most signatures that are remembered. A plan takes some kilobytes, beside its workspaces.
_SIGNATURES = 64
# Recording takes as long as a few short calls, so this many come first.
_CALLS_BEFORE = 2
# Longer work would gain little.
_LONGEST_SECONDS = 5e-3


class Library(NamedTuple):
    """What a replay needs of the caller's library of arrays."""

    arrays: frozenset[type]
    #: An array's address, and all else that sets how it is read. This must be quick.
    locate: Callable[[Any], tuple[int, Hashable]]
    #: A function that allocates a contiguous array like this one, and gives it with its address.
    maker: Callable[[Any], Callable[[], tuple[Any, int]]]
    #: What to call on an argument that is overwritten.
    mark_changed: Callable[[Any], None] = lambda _: None


def _numpy_maker(like: Array) -> Callable[[], tuple[Array, int]]:
    shape, dtype = like.shape, like.dtype
    return lambda: (x := np.empty(shape, dtype), address_of(x))


NUMPY = Library(
    frozenset([np.ndarray]),
    lambda x: (address_of(x), (x.shape, x.strides, x.dtype, x.flags.writeable)),
    _numpy_maker,
)


class _Watch:
    """A call's only launch. A refused call has none, so that its temporaries can be freed."""

    launch: Launch | None = None
    is_refused = is_in_place = False


class _Failure(NamedTuple):
    """A replay that has overwritten an argument and flagged an error, so can't be run again."""

    recording: Recording
    bases: list[int]
    arguments: int

    def restore(self, launch: Launch) -> None:
        """Give the same launch's new arrays what the replay has left in its own."""
        for x, source in zip(launch.arrays(), self.recording.sources, strict=True):
            if not isinstance(source, int):
                if x.flags.writeable:
                    x[...] = source
            elif source >= self.arguments:
                ctypes.memmove(address_of(x), self.bases[source], x.nbytes)


_CURRENT: contextvars.ContextVar[_Watch | _Failure | None] = contextvars.ContextVar(
    "replay", default=None
)


def run(launch: Launch, progress: bool, in_place: bool = False) -> bool:
    """`threads.run`, for a launch that may be replayed. If `in_place`, it changes an argument."""
    current = _CURRENT.get()
    if isinstance(current, _Failure):
        current.restore(launch)
        return False
    succeeded = threads.run(*launch, progress)
    if current:
        if current.launch or launch.load.seconds > _LONGEST_SECONDS or not succeeded:
            refuse()
        elif not current.is_refused:
            current.launch, current.is_in_place = launch, in_place
    return succeeded


def refuse() -> None:
    """Keep the current call from being replayed."""
    if isinstance(current := _CURRENT.get(), _Watch):
        current.launch, current.is_refused = None, True


class _Plan(NamedTuple):
    """A watched call. Its bases are the addresses of its arguments, and then of its new results."""

    recording: Recording
    makers: list[Callable[[], tuple[Any, int]]]
    #: The base of each result, or of the only one if that isn't in a tuple.
    results: list[int] | int
    #: Pairs of arguments that were the same array, and must be so again.
    aliases: list[tuple[int, int]]
    #: An overwritten argument, another, and the gaps between their addresses at which they overlap.
    hazards: list[tuple[int, int, int, int]]
    #: The arguments that are overwritten.
    written: list[int]

    def suits(self, bases: list[int]) -> bool:
        for first, second in self.aliases:
            if bases[first] != bases[second]:
                return False
        for written, other, low, high in self.hazards:
            if low < bases[written] - bases[other] < high:
                return False
        return True


def _plan(library: Library, watch: _Watch, given: list[int], returned: Any) -> _Plan | None:
    """None unless the launch alone leads from the arguments, at `given`, to the results."""
    is_bare = type(returned) is not tuple
    results = [returned] if is_bare else returned
    if (launch := watch.launch) is None or {*map(type, results)} - library.arrays:
        return None
    starts = [library.locate(x)[0] for x in results]
    new = {start: x for start, x in zip(starts, results, strict=True) if start not in given}
    written, bases = {*starts} - new.keys(), [*given, *new]

    arrays = [x for x in launch.arrays() if x.size]
    uses, views = collections.Counter(map(address_of, arrays)), {address_of(x): x for x in arrays}
    constants = [x for start, x in views.items() if start not in bases]
    if (
        bool(written) != watch.is_in_place
        or not views.keys() >= {*bases}  # one was converted, or is empty
        or any(given.count(x) != (1 if x in written else uses[x]) for x in given)
        or any(not views[x].flags.c_contiguous or views[x].nbytes != new[x].nbytes for x in new)
        or any(np.may_share_memory(x, views[base]) for x in constants for base in bases)
    ):
        return None
    aliases = [(given.index(x), i) for i, x in enumerate(given) if given.index(x) < i]
    hazards = [
        (given.index(x), given.index(y), *overlapping_gaps(views[x], other))
        for x in written
        for other in arrays  # two may start together and end apart
        if (y := address_of(other)) != x and y in given
    ]
    makers, positions = [*map(library.maker, new.values())], [*map(bases.index, starts)]
    found = positions[0] if is_bare else positions
    recording = Recording(launch, bases)
    return _Plan(recording, makers, found, aliases, hazards, [*map(given.index, written)])


class _Entry:
    """What is known of a signature."""

    calls = 0
    plan: _Plan | None = None


@functools.lru_cache(maxsize=_SIGNATURES)
def _entry(*_signature: Hashable) -> _Entry:
    return _Entry()


forget_plans = _entry.cache_clear
run_in_child(forget_plans)  # a plan may name the parent's OpenMP team


def _within(current: _Watch | _Failure, call: Callable[[], Any]) -> Any:
    context = contextvars.copy_context()
    context.run(_CURRENT.set, current)
    return context.run(call)


def replayed(
    library: Library, name: Hashable, values: Sequence[Any], call: Callable[[], Any]
) -> Any:
    """The array, or arrays, of a `call` that depends on nothing but `name` and `values`."""
    try:
        key = call_key(values, library.arrays, library.locate)
    except RuntimeError:  # a sparse tensor has no address, and the call has the better message
        key = None
    if key is None or _CURRENT.get():
        return call()
    signature, arrays, bases = key
    entry = _entry(threading.get_ident(), name, *signature)
    if (plan := entry.plan) is None:
        entry.calls += 1
        if entry.calls != _CALLS_BEFORE + 1:
            return call()
        returned = _within(watch := _Watch(), call)
        entry.plan = _plan(library, watch, bases, returned)
        return returned
    if (plan.aliases or plan.hazards) and not plan.suits(bases):
        return call()

    for position in plan.written:
        library.mark_changed(arrays[position])
    for make in plan.makers:
        x, address = make()
        arrays.append(x)
        bases.append(address)
    # The plan is out of reach while it runs, as a signal handler's call would change its addresses.
    # It stays so after Ctrl-C, which may leave a worker on it, and after an error, which may leave
    # marks in its own arrays.
    entry.calls, entry.plan = 0, None
    if plan.recording.run(bases, arrays):
        entry.plan, results = plan, plan.results
        return arrays[results] if isinstance(results, int) else (*map(arrays.__getitem__, results),)
    # The usual path finds the cause.
    if not plan.written:
        return call()
    return _within(_Failure(plan.recording, bases, len(bases) - len(plan.makers)), call)


def replays(function: _F) -> _F:
    """Let a public function's calls on NumPy's arrays be `replayed`."""

    @functools.wraps(function)
    def wrapper(*positional: Any, **keywords: Any) -> Any:
        name, values = (function, worker_count(-1), *keywords), (*positional, *keywords.values())
        return replayed(NUMPY, name, values, lambda: function(*positional, **keywords))

    return cast(_F, wrapper)
