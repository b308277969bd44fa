"""Training at one length and testing at others."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from _layer_model import LayerDesign
from _model import Design
from _tasks import Recall, Task
from torch import Tensor, nn
from torch.nn import functional

BATCH = 32
LEARNING_RATE = 1e-2
VALIDATION_SEQUENCES = 256
VALIDATION_INTERVAL = 50  # steps
PIECE = 2**14  # tokens per call in a test, which bounds its memory


@dataclass(frozen=True)
class Budget:
    """How much work an experiment does."""

    seeds: int
    steps: int
    test_tokens: int  # at each length, or one sequence if that is longer


FULL = Budget(seeds=5, steps=2000, test_tokens=2**17)
TINY = Budget(seeds=1, steps=150, test_tokens=2**12)


def cross_entropy(model: nn.Module, symbols: Tensor, states: Tensor) -> Tensor:
    return functional.cross_entropy(model(symbols)[0].mT, states)


def train(
    task: Task | Recall, design: Design | LayerDesign, length: int, steps: int, seed: int
) -> nn.Module:
    """Train on fresh sequences, and keep the weights of least validation loss at that length."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = design.build(task)
    rng = np.random.default_rng(seed)
    validation = task.sample(rng, VALIDATION_SEQUENCES, length)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    best, least = model, math.inf
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        cross_entropy(model, *task.sample(rng, BATCH, length)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % VALIDATION_INTERVAL == 0:
            with torch.no_grad():
                loss = cross_entropy(model, *validation).item()
            if loss < least:
                best, least = copy.deepcopy(model), loss
    return best


def held_out(task: Task | Recall, length: int, tokens: int, seed: int) -> tuple[Tensor, Tensor]:
    """Test sequences, from a stream of their own. Every model of a seed gets the same ones."""
    return task.sample(np.random.default_rng([seed, length]), max(1, tokens // length), length)


def last_quarter(values: Tensor) -> Tensor:
    """The positions that are scored, of a (B, T) tensor."""
    return values[:, 3 * values.shape[1] // 4 :]


def accuracy(predicted: Tensor, states: Tensor) -> float:
    return last_quarter(predicted == states).double().mean().item()


@torch.no_grad()
def predict(model: nn.Module, symbols: Tensor) -> Tensor:
    predicted, state = [], None
    for piece in symbols.split(max(1, PIECE // len(symbols)), dim=1):
        logits, state = model(piece, state)
        predicted.append(logits.argmax(2))
    return torch.cat(predicted, dim=1)


def evaluate(
    models: Sequence[nn.Module], task: Task | Recall, lengths: Sequence[int], tokens: int
) -> np.ndarray:
    """The accuracy of each seed's model at each length."""
    scores = np.empty((len(models), len(lengths)))
    for seed, column in np.ndindex(scores.shape):
        symbols, states = held_out(task, lengths[column], tokens, seed)
        scores[seed, column] = accuracy(predict(models[seed], symbols), states)
    return scores


def compare(
    task: Task | Recall,
    designs: dict[str, Design | LayerDesign],
    lengths: Sequence[int],
    budget: Budget,
) -> dict[str, np.ndarray]:
    """Train each design at the first of `lengths`, once per seed, and test it at all of them."""
    scores = {}
    for name, design in designs.items():
        models = [train(task, design, lengths[0], budget.steps, s) for s in range(budget.seeds)]
        scores[name] = evaluate(models, task, lengths, budget.test_tokens)
    return scores
