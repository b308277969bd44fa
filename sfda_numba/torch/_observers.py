"""Whether a tracer, a dispatch mode or a transform is active. PyTorch has no public test of that.

Its private flags are tried once. On a release where they are gone, or miss a mode or a transform,
every call counts as observed, which is slower but always right.
"""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad


def _from_flags() -> Callable[[], bool]:
    keys = torch.DispatchKey
    # Each observer adds a key of its own to these, for its thread.
    usual = torch.DispatchKeySet(keys.BackendSelect).add(keys.ADInplaceOrView)
    included = torch._C._dispatch_tls_local_include_set
    return lambda: (included() - usual).raw_repr() != 0


def _choose() -> Callable[[], bool]:
    try:
        has_observer = _from_flags()
        with torch.utils._python_dispatch.TorchDispatchMode():
            sees_modes = has_observer()
        sees_transforms = torch.func.functionalize(has_observer)()
    except Exception:  # a private name may change in any way
        return lambda: True
    return has_observer if sees_modes and sees_transforms else lambda: True


has_observer = _choose()
is_profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)


def may_have_tangents() -> bool:
    """Whether forward mode is on, which is quicker to ask than each tensor."""
    return getattr(forward_ad, "_current_level", 0) >= 0
