"""Time against length, beside the peers. Run it on an idle machine."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from asv_benchmarks.benchmarks import delta, softmax
from asv_benchmarks.benchmarks.delta_peers import fla_naive, onnxruntime_kda
from asv_benchmarks.benchmarks.measure import THREADS, best_times
from asv_benchmarks.benchmarks.softmax_peers import torch_sdpa
from sfda_numba import attention, sfda

TOKENS = [4**i for i in range(3, 9)]
POINTS = [4**i for i in range(4, 11)]
# The slow peers stop at these lengths, so that every point is measured and none is scaled up.
MOST_FOR_FLA, MOST_FOR_PYTORCH = 4**6, 4**8


def delta_calls(n):
    arrays = delta.inputs(1, n, 4, 128)
    calls = {
        "sfda": partial(sfda, *arrays),
        "onnxruntime": onnxruntime_kda(*arrays, threads=THREADS),
    }
    if n <= MOST_FOR_FLA:
        peer = fla_naive("kda").naive_chunk_kda
        calls["FLA's PyTorch reference"] = partial(peer, *map(torch.from_numpy, arrays))
    ours, *others = (call()[0] for call in calls.values())
    assert all(abs(ours - np.asarray(x)).max() <= 1e-4 * abs(ours).max() for x in others)
    return calls


def softmax_calls(n):
    calls = {}
    for d in 1, 2, 3:
        q, k, v = softmax.inputs("normal", n, d)
        calls[f"attention, d = {d}"] = ours = partial(attention, q, k, v, scale=10)
        assert abs(ours()[:64] - torch_sdpa(q[:64], k, v, scale=10)()).max() <= 1e-4
    if n <= MOST_FOR_PYTORCH:  # it pads narrower heads to the three value columns
        calls["PyTorch"] = torch_sdpa(q, k, v, scale=10)
    return calls


def draw(path, tokens=TOKENS, points=POINTS, rounds=3, seconds=0.1):
    """Write the picture, and return each curve's seconds by length."""
    panels = [
        ("Delta attention, (1, n, 4, 128)", "Tokens, n", tokens, delta_calls),
        ("Softmax attention, scale = 10", "Queries and keys, n", points, softmax_calls),
    ]
    figure, everything = Figure(figsize=(9, 4), layout="constrained"), {}
    for axes, (title, label, lengths, calls_at) in zip(figure.subplots(1, 2), panels, strict=True):
        curves = {}
        for n in lengths:
            calls = calls_at(n)
            times = best_times(*calls.values(), rounds=rounds, seconds=seconds)
            for name, time in zip(calls, times, strict=True):
                curves.setdefault(name, {})[n] = time
        for name, curve in curves.items():
            style = "o-" if name.startswith(("sfda", "attention")) else "s--"
            axes.loglog(list(curve), list(curve.values()), style, ms=4, label=name)
        axes.set(title=title, xlabel=label, ylabel="Seconds")
        axes.grid(alpha=0.3)
        axes.legend()
        everything |= curves
    figure.savefig(path, dpi=90)
    return everything


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    for name, curve in draw(Path(__file__).with_suffix(".png")).items():
        print(name, *(f"{n}: {seconds:.2g} s" for n, seconds in curve.items()), sep="\n  ")
