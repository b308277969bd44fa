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

from benchmarks.gpu_measure import cuda_torch

ROOT = Path(__file__).parents[1]
MODULES = "gpu_delta", "gpu_softmax"


def run_tests():
    folders = [f"tests/{name}" for name in ("gpu", "delta", "softmax")]
    command = [sys.executable, "-m", "pytest", "--gpu=real", "-n", "auto", "-q", "--tb=short"]
    done = subprocess.run([*command, *folders], cwd=ROOT, capture_output=True, text=True)
    return {"passed": done.returncode == 0, "log": (done.stdout + done.stderr).splitlines()}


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output, results = parser.parse_args().output, {"gpu": cuda_torch().cuda.get_device_name()}
    for name, outcome in itertools.chain([("tests", run_tests())], run_benchmarks()):
        results[name] = outcome
        output.write_text(json.dumps(results, indent=1))  # as it goes, in case it is cut short
        print(name, outcome.get("log", [outcome])[-1], flush=True)
    del results["gpu"]
    return not results["tests"]["passed"] or any("error" in x for x in results.values())


if __name__ == "__main__":
    sys.exit(main())
