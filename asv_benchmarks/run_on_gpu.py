"""Run the GPU's tests and benchmarks, and write the results to a JSON file.

The benchmarks are asv's, but share one process, so that the peers compile and tune themselves once.
"""

import argparse
import importlib
import itertools
import json
import subprocess
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = "gpu_delta", "gpu_softmax"


def run_tests():
    """Yield the outcome, after showing the log as it comes."""
    folders = [f"tests/{name}" for name in ("gpu", "delta", "softmax")]
    command = [sys.executable, "-m", "pytest", "--gpu=real", "-n", "auto", "-q", "--tb=short"]
    log = []
    with subprocess.Popen([*command, *folders], cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            print(line, end="", flush=True)
            log.append(line.rstrip())
    yield "tests", {"error": log} if run.returncode else {"summary": log[-1]}


def measure(suite, parameters):
    """Each `track_` figure, with its unit."""
    arguments = (suite.setup_cache(), *parameters) if hasattr(suite, "setup_cache") else parameters
    suite.setup(*arguments)
    tracks = {name: getattr(suite, name) for name in dir(suite) if name.startswith("track_")}
    return {name: [track(*arguments), track.unit] for name, track in tracks.items()}


def run_benchmarks():
    """Yield each case's name, and its figures or why there are none."""
    for module in MODULES:
        for name, kind in vars(importlib.import_module(f"benchmarks.{module}")).items():
            if isinstance(kind, type) and hasattr(kind, "setup"):
                for parameters in itertools.product(*getattr(kind, "params", ())):
                    try:
                        figures = measure(kind(), parameters)
                    except Exception:
                        figures = {"error": traceback.format_exc().splitlines()}
                    yield " ".join([f"{module}.{name}", *map(str, parameters)]), figures


def main():
    sys.path.insert(0, str(ROOT))  # the package needn't be installed
    from benchmarks.gpu_measure import cuda_torch

    parts = {"tests": run_tests, "benchmarks": run_benchmarks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", choices=parts)
    options, gpu, results = parser.parse_args(), cuda_torch().cuda.get_device_name(), {}
    for part in [options.only] if options.only else parts:
        for name, outcome in parts[part]():
            results[name] = outcome
            # As it goes, in case the run is cut short.
            options.output.write_text(json.dumps({"gpu": gpu} | results, indent=1))
            print(name, outcome.get("error", [outcome])[-1], flush=True)
    return any("error" in outcome for outcome in results.values())


if __name__ == "__main__":
    sys.exit(main())
