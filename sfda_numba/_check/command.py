"""The command's options, and what it prints."""

import argparse
import importlib.metadata
import platform
import sys
import time
from collections.abc import Sequence

import llvmlite
import numba
import numpy as np
import scipy
from tqdm import tqdm

from .._core.workers import worker_count
from . import cpu, cuda
from .runner import Outcome, run_all


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    suite = cuda if options.backend == "cuda" else cpu
    checks = [check for check in suite.CHECKS if options.k in check.name]
    if not checks:
        names = "\n  ".join(check.name for check in suite.CHECKS)
        parser.error(f"-k is {options.k!r}; expected a part of one of these names:\n  {names}")
    try:
        processes = min(worker_count(options.workers), len(checks))
    except ValueError as error:
        parser.error(str(error))
    if options.backend == "cuda":
        try:
            cuda.require()
        except (ImportError, RuntimeError) as error:
            print(error, file=sys.stderr)
            return 1
        if options.workers < 0:
            processes = min(processes, cuda.MOST_PROCESSES)

    for name, version in (_versions() | suite.describe()).items():
        print(f"{name:<11}{version}")
    print(flush=True)
    start, outcomes = time.perf_counter(), []
    with tqdm(total=len(checks), unit="check", leave=False) as bar:
        for outcome in run_all(checks, options.backend, processes):
            outcomes.append(outcome)
            bar.write(
                f"{outcome.status}: {outcome.name} ({outcome.seconds:.1f} s): {outcome.detail}"
            )
            sys.stdout.flush()
            bar.update()
    is_every_kernel = suite is cpu and len(checks) == len(cpu.CHECKS)
    return _print_verdict(outcomes, time.perf_counter() - start, is_every_kernel)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m sfda_numba",
        description="Compile the kernels, and check each against the NumPy reference.",
    )
    parser.add_argument(
        "--backend",
        choices=["cpu", "cuda"],
        default="cpu",
        help="every CPU kernel (the default), or the GPU's for the common dtypes and widths",
    )
    parser.add_argument(
        "--workers",
        type=int,
        default=-1,
        metavar="N",
        help="the number of processes, where 1 is this one. The default is one for each core, "
        f"and at most {cuda.MOST_PROCESSES} for a GPU",
    )
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="run only the checks that have this in their names"
    )
    return parser


def _versions() -> dict[str, str]:
    try:
        own = importlib.metadata.version("sfda_numba")
    except importlib.metadata.PackageNotFoundError:
        own = "not installed"
    return {
        "sfda_numba": own,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "NumPy": np.__version__,
        "SciPy": scipy.__version__,
        "Numba": f"{numba.__version__}, with llvmlite {llvmlite.__version__}",
    }


def _print_verdict(outcomes: Sequence[Outcome], seconds: float, is_every_kernel: bool) -> int:
    """Return the exit status. `is_every_kernel` says that the checks should reach all the CPU's."""
    passed = sum(x.status == "ok" for x in outcomes)
    failed = [x.name for x in outcomes if x.status == "FAILED"]
    is_cached = {name: found for x in outcomes for name, found in x.kernels.items()}
    # A check that fails may stop short of its kernels.
    missed = sorted(cpu.kernels() - is_cached.keys()) if is_every_kernel and not failed else []

    status = "FAILED" if failed or missed else "OK"
    print(f"\n{status}: {passed} of {len(outcomes)} checks passed in {seconds:.0f} s.")
    if unsupported := len(outcomes) - passed - len(failed):
        print(f"Not supported on this card: {unsupported} of the checks.")
    if failed:
        print("These failed:", *failed, sep="\n  ")
    if missed:
        print("No check reached these kernels, so a later call may compile:", *missed, sep="\n  ")
    if not all(is_cached.values()):
        print(
            "The cache could not be written, so each process will compile for itself. Set "
            "NUMBA_CACHE_DIR to a writable folder, and run this again."
        )
    elif is_every_kernel and status == "OK":
        print(f"All {len(is_cached)} kernels are cached, so no later call will compile.")
    return int(status != "OK")
