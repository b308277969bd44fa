"""Check, time and test the GPU backend, with the cheapest and most telling cases first.

Each case is appended to the output as a line of JSON when it ends. The benchmarks are asv's, but
share one process, so that the peers compile and tune themselves once. The package needn't be
installed, and a case that needs a missing peer is skipped.
"""

import argparse
import functools
import importlib
import importlib.metadata
import itertools
import json
import math
import platform
import re
import subprocess
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = re.compile(r"numpy|scipy|numba|numba.cuda|llvmlite|cupy.*|torch|triton|fla.core")
SUITES = [
    *("gpu_delta.Decoding", "gpu_delta.Forward", "gpu_softmax.Short", "gpu_softmax.Dense"),
    *("gpu_softmax.Million", "gpu_delta.Training", "gpu_delta.Complex", "gpu_softmax.Gaussian"),
]
LONG_SUITES = ["scaling.Threads", "gpu_softmax.TenMillion"]
TESTS = ["tests/gpu", "tests/delta", "tests/softmax"]
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
CHECK = [sys.executable, "-m", "sfda_numba", "--backend", "cuda"]


def output_of(*command):
    try:
        return subprocess.check_output(command, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def versions(_):
    from cpuinfo import get_cpu_info

    installed = (x.name for x in importlib.metadata.distributions())
    processor = get_cpu_info()
    return {
        "gpu": output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
        "cpu": f"{processor['count']} cores of {processor['brand_raw']}",
        "python": platform.python_version(),
        "packages": {x: importlib.metadata.version(x) for x in installed if PACKAGES.fullmatch(x)},
    }


def run_program(command, deadline):
    """The last line that it prints, or all of them if it fails or runs out of time."""
    seconds = deadline - time.monotonic()
    limit = ["timeout", "--signal=INT", "--kill-after=10", f"{seconds}"] * (seconds < math.inf)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run([*limit, *command], cwd=ROOT, text=True, check=False, **streams)
    log = done.stdout.splitlines() or [f"exit status {done.returncode}"]
    return {"error": log} if done.returncode else {"summary": log[-1]}


def run_benchmark(suite, parameters, _):
    """Each `track_` figure. One that needs a missing peer is left out."""
    suite.setup(*parameters)
    tracks = [name for name in dir(suite) if name.startswith("track_")]
    figures = {name.removeprefix("track_"): getattr(suite, name)(*parameters) for name in tracks}
    return {name: x for name, x in figures.items() if not math.isnan(x)}


def benchmarks(suites):
    for name in suites:
        module, kind = name.split(".")
        suite = getattr(importlib.import_module(f"benchmarks.{module}"), kind)
        for parameters in itertools.product(*suite.params):
            case = f"{name} {'; '.join(map(str, parameters))}"
            yield case, functools.partial(run_benchmark, suite(), parameters)


def cases(gpu):
    """Each one's name, and a function from the deadline to its outcome."""
    yield "check", functools.partial(run_program, CHECK)
    yield from benchmarks(SUITES)
    pytest = [sys.executable, "-m", "pytest", f"--gpu={gpu}", "-n", "auto", "-q", "--tb=short"]
    for folder in TESTS:
        yield folder, functools.partial(run_program, [*pytest, folder])
    for tool in SANITIZERS * (gpu == "real"):
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", f"--tool={tool}"]
        yield (
            f"sanitizer {tool}",
            functools.partial(run_program, [*sanitizer, *CHECK, "--workers=1"]),
        )
    yield from benchmarks(LONG_SUITES)


def outcome_of(run, deadline):
    start = time.monotonic()
    try:
        outcome = run(deadline)
    except NotImplementedError as reason:  # asv's way to skip
        outcome = {"skipped": str(reason)}
    except Exception:
        outcome = {"error": traceback.format_exc().splitlines()}
    return outcome | {"seconds": round(time.monotonic() - start, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("-k", default="", metavar="REGEX", help="only cases whose names match")
    parser.add_argument("--deadline", type=float, default=math.inf, metavar="SECONDS")
    parser.add_argument("--gpu", choices=["real", "simulated"], default="real", help="for tests")
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    deadline, has_failed = time.monotonic() + options.deadline, False
    chosen = (case for case in cases(options.gpu) if re.search(options.k, case[0]))
    for name, run in itertools.chain([("versions", versions)], chosen):
        if time.monotonic() >= deadline:
            print(f"The deadline has come before {name}")
            break
        outcome = outcome_of(run, deadline)
        with options.output.open("a", encoding="utf-8") as file:
            print(json.dumps({"case": name} | outcome), file=file)
        print(f"{name}:", outcome.get("error", [outcome])[-1], flush=True)
        has_failed |= "error" in outcome
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
