"""Timing on the GPU, and its limits."""

import functools
import time

from .measure import best_times

# This many calls are queued before each wait, as a model would queue them.
_QUEUED = 10


def cuda_torch():
    """PyTorch. Without a GPU, this raises what makes asv skip a benchmark."""
    import torch

    if not torch.cuda.is_available():
        raise NotImplementedError("there is no GPU")
    return torch


def gpu_times(*functions, queued=_QUEUED, rounds=2):
    """Each function's shortest time, whether the host or the device sets it."""

    def finished(function):
        for _ in range(queued):
            function()
        cuda_torch().cuda.synchronize()

    calls = [functools.partial(finished, function) for function in functions]
    return [seconds / queued for seconds in best_times(*calls, rounds=rounds)]


def host_time(function):
    """What a call takes to queue its work."""
    times = []
    for _ in range(20):
        cuda_torch().cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_QUEUED):
            function()
        times.append(time.perf_counter() - start)
    return min(times) / _QUEUED


def device_time(function):
    """What a call takes when a CUDA graph replays it, so that the host has no part."""
    cuda = cuda_torch().cuda
    function()
    with cuda.graph(graph := cuda.CUDAGraph()):
        for _ in range(_QUEUED):
            function()
    return gpu_times(graph.replay)[0] / _QUEUED


@functools.cache
def limits():
    """The bytes that a copy moves in a second, and the flop of a large product in bfloat16."""
    torch = cuda_torch()
    source, target = torch.empty((2, 2**29), dtype=torch.uint8, device="cuda")
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    copy, product = gpu_times(lambda: target.copy_(source), lambda: matrix @ matrix)
    return 2 * source.nbytes / copy, 2 * len(matrix) ** 3 / product
