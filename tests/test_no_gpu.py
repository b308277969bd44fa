"""What a call with ``backend="cuda"`` says where it can't run."""

import importlib.util

import pytest

from tests.processes import python

_CALL = """
import sys
from sfda_numba._gpu.placement import placed

sys.modules.update(dict.fromkeys(sys.argv[1:]))
try:
    placed()(lambda backend: None)(backend="cuda")
except (ImportError, RuntimeError) as error:
    print(repr(error))
"""


def test_missing_extra():
    message = python("-c", _CALL, "cupy")
    assert message.startswith("ImportError")
    assert "needs cupy" in message
    assert 'pip install ".[cuda]"' in message


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["cupy", "numba_cuda"])), reason="needs the cuda extra"
)
def test_missing_gpu():
    message = python("-c", _CALL, CUDA_VISIBLE_DEVICES="")
    assert message.startswith("RuntimeError")
    assert "found no GPU" in message
    assert "backend='cpu'" in message
