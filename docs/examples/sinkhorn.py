"""Entropic optimal transport between two clouds of 10⁵ points, by log-domain Sinkhorn."""

import numpy as np
from matplotlib.figure import Figure

from sfda_numba import attention


def clouds(n):
    """A disc, and a ring with five lobes."""
    rng = np.random.default_rng(0)
    x, y = np.exp(2j * np.pi * rng.random((2, n)))
    x *= np.sqrt(rng.random(n))
    y *= 0.8 + 0.2 * (y**5).real + 0.05 * rng.standard_normal(n)
    return np.c_[x.real, x.imag], np.c_[y.real, y.imag]


def half_step(x, y, g, temperature):
    """The potential that balances the rows of the plan, and the mean destination of each x."""
    options = {"scale": 1 / temperature, "bias": g / temperature - np.log(len(y)), "eps": 1e-5}
    destinations, lse = attention(x, y, y, return_lse=True, **options)
    return -temperature * lse, destinations


def sinkhorn(x, y, temperature, tolerance=1e-3, most_steps=1000):
    """The potentials of the plan exp((x·y + f + g) / temperature) / (n m), and its map."""
    f = np.zeros(len(x))
    for step in range(most_steps):
        current = max(temperature, 0.8**step)  # a hot plan converges at once, and starts the next
        g, _ = half_step(y, x, f, current)
        previous, (f, destinations) = f, half_step(x, y, g, current)
        misplaced = abs(np.expm1((previous - f) / current)).mean()
        if current == temperature and misplaced < tolerance:
            print(f"{step + 1} steps; {misplaced:.1e} of the mass is misplaced")
            return f, g, destinations
    raise RuntimeError(f"{misplaced:.1e} of the mass is misplaced after {most_steps} steps")


def main(n=100_000, temperature=0.003, picture="sinkhorn.jpg"):
    x, y = clouds(n)
    f, g, destinations = sinkhorn(x, y, temperature)

    figure = Figure(figsize=(10, 2.7), layout="constrained")
    panels = {"Source": x, "Halfway": (x + destinations) / 2, "Moved": destinations, "Target": y}
    checks = np.floor(4 * x).sum(axis=1) % 2
    for axes, (title, points) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        colours = "gray" if points is y else np.where(checks, "C0", "C1")
        axes.scatter(*points.T, s=0.3, c=colours, linewidths=0)
        axes.set(
            title=title, aspect=1, xlim=(-1.15, 1.15), ylim=(-1.15, 1.15), xticks=[], yticks=[]
        )
    figure.savefig(picture)
    return f, g, destinations


if __name__ == "__main__":
    main()
