"""The one place where a backend is chosen."""

from ._core.arguments import Backend, check_choice, check_flags
from ._core.backend import BackendProtocol, Execution
from ._core.signatures import Arguments
from ._core.workers import worker_count
from ._cpu import backend as cpu
from ._gpu import backend as cuda
from .reference import backend as reference

# For a call with arrays on the GPU, `placed` has already replaced "auto" with "cuda".
_BACKENDS: dict[str, BackendProtocol] = {
    "auto": cpu,
    "cpu": cpu,
    "cuda": cuda,
    "reference": reference,
}
_NAMES = tuple(_BACKENDS)


def backend_named(name: Backend) -> BackendProtocol:
    check_choice("backend", name, _NAMES)
    return _BACKENDS[name]


def execution(backend: Backend, workers: int, progress: bool, check_values: bool) -> Execution:
    """Check the options that every public function has, and choose the backend."""
    check_flags(progress=progress, check_values=check_values)
    check_choice("backend", backend, _NAMES)
    return Execution(_BACKENDS[backend], worker_count(workers), progress, check_values)


def execution_of(arguments: Arguments) -> Execution:
    return execution(
        arguments["backend"], arguments["workers"], arguments["progress"], arguments["check_values"]
    )
