import cupy
import numpy as np
import pytest

from sfda_numba._cuda.jit import kernel
from tests.gpu.inspection import reports
from tests.gpu.test_simulator import cuda, product, run

pytestmark = pytest.mark.simulated


def test_lean_kernel(gpu):
    words = np.zeros((16, 8), np.int32)
    run(product, words.view(np.float32), words, words)
    assert gpu.launches[0].mma == 1
    for report in reports(gpu.launches[0]).values():
        assert 8 < report.registers < 64
        assert (report.stack_bytes, report.spill_bytes, report.float64) == (0, 0, 0)
        assert report.count("HMMA") == 1


def test_wasteful_kernel(gpu):
    @kernel(1024, 2)
    def wasteful(x):
        held = cuda.local.array(24, np.float64)
        for i in range(24):
            held[i] = x[i]
        cuda.syncthreads()
        for i in range(24):
            x[i] = held[i] * held[23 - i]

    wasteful[1, 1](cupy.zeros(24))
    for report in reports(gpu.launches[0].ptx).values():
        assert report.registers == 32
        assert min(report.stack_bytes, report.spill_bytes, report.float64) > 0
