"""How a mod-5 counter's phase drifts when it is rounded or learned, and what snapping repairs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from _report import Panel, main, report
from _training import FULL, TINY, Budget, evaluate, held_out, train
from constructed_counter import ANGLES, MODULUS, TASK
from learned_counter import DESIGNS
from torch import Tensor

from sfda_numba.torch import sfda

ROUNDED_LENGTHS = 10, 100, 1000, 10**4, 10**5, 10**6, 10**7
LEARNED_LENGTHS = 48, 192, 768, 3072, 10**4, 10**5, 10**6
PRECISIONS = {  # of the phase, and of the state
    "bfloat16": (torch.bfloat16, torch.complex64),
    "float16": (torch.float16, torch.complex64),
    "float32": (torch.float32, torch.complex64),
    "float64": (torch.float64, torch.complex64),
    "float64, complex128 state": (torch.float64, torch.complex128),
}


def angle_errors(
    symbols: Tensor, counts: Tensor, phase_dtype: torch.dtype, dtype: torch.dtype
) -> Tensor:
    """How far one complex channel is from its count's root of unity, after each symbol."""
    one = torch.ones((), dtype=dtype).expand(*symbols.shape, 1, 1)
    phase = ANGLES.to(phase_dtype)[symbols][..., None, None]
    output, _ = sfda(one, one, one, None, 0, phase=phase, initial_state=one[:, :1], workers=1)
    # The output is the state's conjugate, so the exact root turns it back to 1.
    return (output[:, :, 0, 0] * torch.exp(1j * ANGLES)[counts]).angle().abs()


def rounded_phases(lengths: Sequence[int], budget: Budget) -> Panel:
    curves = {name: np.empty((budget.seeds, len(lengths))) for name in PRECISIONS}
    for seed in range(budget.seeds):
        symbols, counts = held_out(TASK, lengths[-1], lengths[-1], seed)
        for name, dtypes in PRECISIONS.items():
            errors = angle_errors(symbols, counts, *dtypes)
            curves[name][seed] = [errors[:, :length].max().item() for length in lengths]
    return Panel("Exact phases, rounded", lengths, curves, tolerance=math.pi / MODULUS)


def learned_phases(lengths: Sequence[int], budget: Budget) -> Panel:
    curves = {}
    for name in "SFDA", "Phase only":
        design = DESIGNS[name]
        models = [train(TASK, design, lengths[0], budget.steps, s) for s in range(budget.seeds)]
        curves[name] = evaluate(models, TASK, lengths, budget.test_tokens)
        for model in models:
            model.snapped_to = MODULUS
        curves[f"{name}, snapped"] = evaluate(models, TASK, lengths, budget.test_tokens)
        if design.has_gates:  # finite logits never quite stop the decay or the writes
            for model in models:
                model.design = replace(design, has_gates=False)
            curves[f"{name}, snapped, gates off"] = evaluate(
                models, TASK, lengths, budget.test_tokens
            )
    return Panel("Phases learned at 48", lengths, curves, chance=1 / MODULUS)


def run(tiny: bool, out: Path) -> list[Panel]:
    budget, sizes = (TINY, slice(5)) if tiny else (FULL, slice(None))
    panels = [
        rounded_phases(ROUNDED_LENGTHS[sizes], budget),
        learned_phases(LEARNED_LENGTHS[sizes], budget),
    ]
    report(panels, out / "phase_drift.png")
    return panels


if __name__ == "__main__":
    main(run, __doc__)
