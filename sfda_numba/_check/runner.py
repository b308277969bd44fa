"""Running checks, in this process or in several."""

import multiprocessing
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Literal, NamedTuple

from .._core.arguments import Backend
from .._cpu.runtime import jit
from . import cuda
from .comparison import Check

# An exception is shown with this many of its innermost frames.
_FRAMES = 4


class Outcome(NamedTuple):
    name: str
    status: Literal["ok", "FAILED", "not supported on this card"]
    #: The result that is nearest its tolerance, those that are beyond it, or an exception.
    detail: str
    seconds: float = 0
    #: The CPU kernels that its process had run by then, and whether each is cached on disk.
    kernels: Mapping[str, bool] = {}


def run_all(checks: Sequence[Check], backend: Backend, processes: int) -> Iterator[Outcome]:
    """The outcomes, as the checks end."""
    if processes == 1:
        yield from (run(check, backend) for check in checks)
        return
    # A CUDA context doesn't survive a fork.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(run, check, backend): check for check in checks}
        for future in as_completed(futures):
            try:
                yield future.result()
            except BrokenProcessPool:
                detail = "a process died before this check ended; --workers 1 shows which kills it"
                yield Outcome(futures[future].name, "FAILED", detail)
    finally:
        pool.shutdown(cancel_futures=True)


def run(check: Check, backend: Backend) -> Outcome:
    start, jit.notice = time.perf_counter(), None
    if backend == "cuda":
        cuda.require()
    outcome = _judge(check, backend)
    return outcome._replace(seconds=time.perf_counter() - start, kernels=jit.LOADED.copy())


def _judge(check: Check, backend: Backend) -> Outcome:
    try:
        comparisons = list(check.run(backend))
    except Exception as error:
        is_refused = isinstance(error, NotImplementedError) and backend == "cuda"
        if is_refused and not cuda.is_fully_supported():
            return Outcome(check.name, "not supported on this card", str(error))
        return Outcome(check.name, "FAILED", traceback.format_exc(-_FRAMES).rstrip())
    if beyond := [x for x in comparisons if x.share > 1]:
        return Outcome(check.name, "FAILED", "; ".join(map(str, beyond)))
    return Outcome(check.name, "ok", str(max(comparisons, key=lambda x: x.share)))
