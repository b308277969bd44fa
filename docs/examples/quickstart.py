"""A first look at `sfda`: its speed and accuracy, and what a phase adds to decay."""

import time

import numpy as np

from sfda_numba import sfda

rng = np.random.default_rng(0)

print("1. A long complex sequence (the first run compiles for some seconds)")
shape = 1, 16384, 4, 64  # batch, tokens, heads, channels
q, k, v = (rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0] for _ in "qkv")
log_decay = -0.01 * rng.random(shape, np.float32)
beta = rng.random(shape[:3], np.float32)
phase = rng.uniform(-np.pi, np.pi, shape)


def timed(backend):
    start = time.perf_counter()
    output, _ = sfda(q, k, v, log_decay, beta, phase=phase, normalize=True, backend=backend)
    return output, time.perf_counter() - start


timed("cpu")
output, seconds = timed("cpu")
exact, reference_seconds = timed("reference")
error = abs(output - exact).max() / abs(exact).max()
print(f"   {shape[1]} tokens, {shape[2]} heads of {shape[3]} channels, in {output.dtype}")
print(f"   Numba kernel {seconds:.3f} s, NumPy reference {reference_seconds:.1f} s")
print(f"   largest error, relative to the largest output: {error:.1e}")

print("2. Counting modulo 5 with a memory of one number")
steps = rng.integers(5, size=(10**6, 1))
count = steps.cumsum() % 5
ones = np.ones(steps.shape, np.float32)

# Each step turns the state by 0, 1 or 2 fifths of a circle. Outputs are conjugates of the state.
turned, _ = sfda(ones, ones, ones, None, 0, phase=2 * np.pi / 5 * steps, initial_state=[[1]])
from_phase = np.rint(-np.angle(turned[:, 0]) * 5 / (2 * np.pi)) % 5

# Each step shrinks the state instead. That can't wrap around, so the state soon fades to zero.
shrunk, _ = sfda(ones, ones, ones, -0.1 * steps, 0, initial_state=[[1]])
from_decay = np.rint(np.log(np.maximum(shrunk[:, 0], 1e-38)) / -0.1) % 5

print("   share of right answers   with a phase   with real decay")
for length in (100, 10**4, 10**6):
    scores = [np.mean(guess[:length] == count[:length]) for guess in (from_phase, from_decay)]
    print(f"   {length:>15,} tokens   {scores[0]:>12.3f}   {scores[1]:>15.3f}")
