"""What keeps a process usable after a ``fork``, which copies locks but not their holders."""

import logging  # noqa: F401  (imports use its lock, so a fork must take that after `importing`)
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import llvmlite.binding

# NumPy would import these in the middle of a call, without the lock `importing`.
import numpy.fft
import numpy.ma  # noqa: F401


def _register(**hooks: Callable[[], Any]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(**hooks)


def hold_across_fork(lock: AbstractContextManager[Any]) -> None:
    """Make a fork wait until no other thread holds this lock. Later ones are taken first."""
    release = partial(lock.__exit__, None, None, None)
    _register(before=lock.__enter__, after_in_parent=release, after_in_child=release)


def run_in_child(function: Callable[[], Any]) -> None:
    """Call this in the child of every fork."""
    _register(after_in_child=function)


# A fork takes this lock last. The holder of any other may need it before letting go, because the
# garbage collector frees LLVM's objects under it.
hold_across_fork(llvmlite.binding.ffi.lib._lock)

#: Held for an import that is put off until a call. A child forked during one would hang on it.
importing = threading.RLock()
hold_across_fork(importing)
