"""A mod-5 counter built from one rotating pair of channels, against a pair that only decays."""

import math
from pathlib import Path

import numpy as np
import torch
from _report import Panel, main, report
from _tasks import counter
from _training import FULL, TINY, accuracy, held_out, last_quarter
from torch import Tensor

from sfda_numba.torch import sfda

MODULUS = 5
TASK = counter(MODULUS)
ANGLES = 2 * math.pi / MODULUS * torch.arange(MODULUS, dtype=torch.float64)
CALIBRATION = 1024, 128  # sequences, and their length
LENGTHS = 128, 512, 2048, 8192, 10**5, 10**6, 10**7
PAPER = {"Rotation": {8192: 1.0}, "Real decay": {8192: 0.201}}


def each_token(symbols: Tensor, *vector: float) -> Tensor:
    return torch.tensor(vector).expand(*symbols.shape, 1, -1)


def rotating(symbols: Tensor) -> Tensor:
    """Turn the identity matrix by each symbol's angle, and read its first row."""
    first = each_token(symbols, 1.0, 0.0)
    start = torch.eye(2).expand(len(symbols), 1, 2, 2)
    output, _ = sfda(
        first, first, first, None, 0,
        rotation=ANGLES[symbols][..., None, None], initial_state=start, workers=1,
    )  # fmt: skip
    return output[:, :, 0]


def decaying(symbols: Tensor) -> Tensor:
    """Write each symbol's point on the circle to a state of the same size, which can't turn."""
    key = each_token(symbols, 0.5**0.5, 0.5**0.5)
    points = torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1).float()
    log_decay = each_token(symbols, math.log(0.9), math.log(0.999))
    output, _ = sfda(key, key, points[symbols][:, :, None], log_decay, 0.5, workers=1)
    return output[:, :, 0]


def prototypes(outputs: Tensor, counts: Tensor) -> Tensor:
    """The mean output for each count, over the positions that are scored."""
    outputs, counts = last_quarter(outputs), last_quarter(counts)
    return torch.stack([outputs[counts == count].mean(0) for count in range(MODULUS)])


def run(tiny: bool, out: Path) -> list[Panel]:
    budget, lengths = (TINY, LENGTHS[:4]) if tiny else (FULL, LENGTHS)
    models = {"Rotation": rotating, "Real decay": decaying}
    curves = {name: np.empty((budget.seeds, len(lengths))) for name in models}
    for seed in range(budget.seeds):
        symbols, counts = TASK.sample(np.random.default_rng(seed), *CALIBRATION)
        decoders = {name: prototypes(model(symbols), counts) for name, model in models.items()}
        for column, length in enumerate(lengths):
            symbols, counts = held_out(TASK, length, budget.test_tokens, seed)
            for name, model in models.items():
                nearest = torch.cdist(model(symbols), decoders[name]).argmin(2)
                curves[name][seed, column] = accuracy(nearest, counts)
    panels = [Panel("Constructed mod-5 counter", lengths, curves, PAPER, chance=1 / MODULUS)]
    report(panels, out / "constructed_counter.png")
    return panels


if __name__ == "__main__":
    main(run, __doc__)
