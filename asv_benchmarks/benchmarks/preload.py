"""What most benchmarks would wait for. asv imports this once, and then forks for each case.

Nothing here may start a thread.
"""

import importlib

from numba.core.registry import cpu_target

for peer in "onnx", "onnxruntime", "torch":
    importlib.import_module(peer)
cpu_target.target_context.refresh()
