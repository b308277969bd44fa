"""The model of the experiments on `SFDALayer`: an embedding, the layer, a linear readout."""

from dataclasses import dataclass

import torch
from _tasks import Recall, Task
from torch import Tensor, nn
from torch.nn import functional

from sfda_numba.torch import SFDALayer

WIDTH = 32
HEAD_DIM = 16


@dataclass(frozen=True)
class LayerDesign:
    """The layer's options. With `angle_scale`, the angles start as that times an `nn.Linear`."""

    control: str = "phase"
    conv_size: int = 4
    max_beta: float = 1
    angle_scale: float | None = None

    def build(self, task: Task | Recall) -> "LayerModel":
        return LayerModel(task, self)


class LayerModel(nn.Module):
    """Maps symbols, (B, T), to logits over a task's states, and returns its own state too."""

    def __init__(self, task: Task | Recall, design: LayerDesign) -> None:
        super().__init__()
        self.start = task.symbols  # a first symbol, as a zero state has nothing to turn
        self.embedding = nn.Embedding(task.symbols + 1, WIDTH)
        # Two real heads have the parameters and the state bytes of a complex one.
        self.layer = SFDALayer(
            WIDTH, 1 if design.control == "phase" else 2, HEAD_DIM, control=design.control,
            conv_size=design.conv_size, max_beta=design.max_beta,
        )  # fmt: skip
        self.readout = nn.Linear(WIDTH, task.states)
        if design.angle_scale is not None:
            nn.Linear.reset_parameters(self.layer.angle)
            with torch.no_grad():
                for parameter in self.layer.angle.parameters():
                    parameter *= design.angle_scale

    def forward(self, symbols: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        length = symbols.shape[1]
        if state is None:
            symbols = functional.pad(symbols, (1, 0), value=self.start)
        y, state = self.layer(self.embedding(symbols), state)
        return self.readout(y[:, -length:]), state
