"""The model of the state-tracking experiments: an embedding, one head of `sfda`, a readout."""

import math
from dataclasses import dataclass

import torch
from _tasks import Task
from torch import Tensor, nn
from torch.nn import functional

from sfda_numba.torch import sfda

WIDTH = 64  # of the embedding; it gives about as many parameters as the paper's model has
VALUE_DIM = 16
MEMORIES = 4, 1000  # at the start, the channels remember this range of tokens


@dataclass(frozen=True)
class Design:
    """Which parts of SFDA a model has."""

    d: int = 16
    is_complex: bool = True
    has_phase: bool = True
    has_gates: bool = True  # without them nothing decays and nothing is written
    reflections: tuple[int, ...] = ()  # the symbols that swap rows 2j and 2j + 1 of the state

    def build(self, task: Task) -> "Tracker":
        return Tracker(task, self)


class Tracker(nn.Module):
    """Maps symbols, (B, T), to logits over a task's states, and returns its own state too."""

    def __init__(self, task: Task, design: Design) -> None:
        super().__init__()
        self.design, d, parts = design, design.d, 2 if design.is_complex else 1
        self.embedding = nn.Parameter(torch.randn(task.symbols, WIDTH))
        self.query, self.key = nn.Linear(WIDTH, parts * d), nn.Linear(WIDTH, parts * d)
        self.value = nn.Linear(WIDTH, parts * VALUE_DIM)
        self.decay, self.beta = nn.Linear(WIDTH, d), nn.Linear(WIDTH, 1)
        self.angle = nn.Linear(WIDTH, d)
        self.readout = nn.Linear(parts * VALUE_DIM, task.states)
        # A zero state has nothing to turn.
        self.start = nn.Parameter(torch.randn(d, parts * VALUE_DIM))
        nn.init.uniform_(self.decay.bias, *(-math.log(x) for x in reversed(MEMORIES)))
        self.permutations = torch.arange(d).repeat(task.symbols, 1)
        self.permutations[list(design.reflections)] ^= 1
        self.snapped_to: int | None = None

    def phases(self) -> Tensor:
        """Each symbol's angles, moved to the nearest `snapped_to`-th root of unity if it is set."""
        angles = self.angle(self.embedding)
        if self.snapped_to is None:
            return angles
        step = 2 * math.pi / self.snapped_to
        return step * (angles.double() / step).round()

    def forward(self, symbols: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        design, x = self.design, self.embedding

        # A token's arguments depend on its symbol alone, so they are computed once per symbol.
        def look_up(table: Tensor) -> Tensor:
            return table.index_select(0, symbols.flatten()).view(*symbols.shape, 1, -1)

        def paired(y: Tensor) -> Tensor:
            return torch.view_as_complex(y.unflatten(-1, (-1, 2))) if design.is_complex else y

        q, k, v = (paired(look_up(f(x))) for f in (self.query, self.key, self.value))
        log_decay, beta = None, 0.0
        if design.has_gates:
            log_decay = look_up(-functional.softplus(self.decay(x)))
            beta = look_up(self.beta(x).sigmoid())[..., 0]
        if state is None:
            state = paired(self.start).expand(len(symbols), 1, -1, -1)
        output, state = sfda(
            q, k, v, log_decay, beta,
            phase=look_up(self.phases()) if design.has_phase else None,
            permutation=look_up(self.permutations) if design.reflections else None,
            scale=1, normalize=True, initial_state=state, workers=1,
        )  # fmt: skip
        features = torch.view_as_real(output) if design.is_complex else output
        return self.readout(features.flatten(2)), state
