"""The convolution, the mask, the state and the stored weights of `SFDALayer`."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from sfda_numba.torch import SFDALayer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
each_control = pytest.mark.parametrize("control", ["phase", "rotation", "none"])

# Left, right and interior padding; fewer tokens than the convolution holds; none; and all.
MASK = torch.tensor([
    [0, 0, 0, 1, 1, 1, 1, 1, 1],
    [1, 1, 1, 1, 1, 0, 0, 0, 0],
    [0, 1, 0, 0, 1, 1, 0, 1, 0],
    [0, 0, 0, 0, 1, 0, 0, 0, 0],
    [0, 0, 0, 0, 0, 0, 0, 0, 0],
    [1, 1, 1, 1, 1, 1, 1, 1, 1],
])  # fmt: skip


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def make(control="phase", **options):
    """The convolution's inputs don't fill whole rows of this state, and no weight is zero."""
    layer = SFDALayer(10, 2, 4, 7, control, dtype=torch.float64, **options)
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return layer


def tokens(*shape):
    return torch.randn(*shape, 10, dtype=torch.float64)


def stored(control):
    """Weights, a state and outputs from before the layer had a convolution."""
    return torch.load(Path(__file__).with_name("stored_layers.pt"))[control]


def reloaded(x, **options):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def with_gradients(results, variables):
    loss = sum((x * (1 + x)).real.sum() for x in results)
    return results, torch.autograd.grad(loss, variables)


@each_control
@pytest.mark.parametrize("max_beta", [1, 2])
def test_the_layer_is_its_equations(control, max_beta):
    layer, x = make(control, max_beta=max_beta), tokens(1, 9)
    u = functional.conv1d(
        functional.pad(x.mT, (3, 0)), layer.convolution.weight[:, None], groups=10
    )
    memory, outputs = torch.zeros(2, 4, 7, dtype=torch.float64), []
    for token in u[0].T:
        q, k, v = (f(token).view(2, -1) for f in (layer.query, layer.key, layer.value))
        decay = (-layer.decay(token)).sigmoid().view(2, -1, 1)
        if control == "none":
            memory = decay * memory
        else:
            decay = torch.polar(decay, layer.angle(token).view(2, -1, 1))
        if control == "phase":
            q, k, v = (torch.complex(y[:, ::2], y[:, 1::2]) for y in (q, k, v))
            memory = decay * memory
        elif control == "rotation":
            turned = decay * torch.complex(memory[:, ::2], memory[:, 1::2])
            memory = torch.stack([turned.real, turned.imag], 2).flatten(1, 2)
        q, k = ((y / (y.abs().square().sum(1, True) + 1e-6).sqrt())[..., None] for y in (q, k))
        beta = max_beta * layer.beta(token).sigmoid()[:, None, None]
        memory = memory + beta * k * (v[:, None].conj() - k.mH @ memory)
        read = (memory.mH @ q)[..., 0] / 2
        read = torch.view_as_real(read).flatten(1) if control == "phase" else read
        outputs.append(layer.output(layer.norm(read).flatten() * layer.gate(token).sigmoid()))
    y, state = layer(x)
    assert_close((y[0], state[0, :, :4]), (torch.stack(outputs), memory))


@each_control
@pytest.mark.parametrize("conv_size", [1, 2, 4])
def test_decoding_equals_one_call(control, conv_size):
    layer, x = make(control, conv_size=conv_size), tokens(2, 7)
    outputs, state = [], None
    for piece in x.split([1, 1, 0, 1, 1, 2, 1], dim=1):
        y, state = layer(piece, state)
        outputs.append(y)
    found = with_gradients((torch.cat(outputs, 1), state), [*layer.parameters()])
    assert_close(found, with_gradients(layer(x), [*layer.parameters()]))


@each_control
@pytest.mark.parametrize("conv_size", [1, 4])
@pytest.mark.parametrize("is_packed", [False, True])
def test_padding_changes_nothing(control, conv_size, is_packed):
    layer, x, is_kept = make(control, conv_size=conv_size), tokens(*MASK.shape), MASK.bool()
    start = layer(tokens(len(x), 5))[1].detach().requires_grad_()
    x[~is_kept] = torch.nan
    variables = [x.requires_grad_(), start, *layer.parameters()]
    if is_packed:
        bounds = [*range(0, MASK.numel() + 1, 9)]
        y, state = layer(x.view(1, -1, 10), start, bounds, attention_mask=is_kept.view(1, -1))
        y = y.view(x.shape)
    else:
        y, state = layer(x, start, attention_mask=MASK)
    ys, states = zip(
        *(layer(x[None, i, is_kept[i]], start[None, i]) for i in range(6)), strict=True
    )
    expected = torch.cat(ys, 1)[0], torch.cat(states)
    assert_close(
        with_gradients((y[is_kept], state), variables), with_gradients(expected, variables)
    )
    assert not y[~is_kept].any()


@pytest.mark.parametrize("control", ["phase", "rotation"])
def test_a_compiled_layer_takes_a_mask_and_a_state(control):
    torch.compiler.reset()
    layer, x = make(control), tokens(*MASK.shape)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    start = layer(x)[1].detach()
    found, expected = (
        with_gradients(f(x, start, attention_mask=MASK), [*layer.parameters()])
        for f in (compiled, layer)
    )
    assert_close(found, expected)


@each_control
def test_the_state_is_a_plain_tensor(control):
    layer, x, beams = make(control), tokens(3, 6), [2, 0, 0]
    state = reloaded(layer(x[:, :5])[1].detach())
    assert type(state) is torch.Tensor
    assert_close(layer(x[beams, 5:], state[beams])[0], layer(x)[0][beams, 5:])
    for zeros in torch.zeros_like(state), torch.zeros(state.shape), torch.zeros(3, 2, 4, 7):
        assert_close(layer(x, zeros), layer(x))
    for stored_state in state.numpy(), state.tolist():
        assert_close(layer(x, stored_state), layer(x, state), rtol=0, atol=0)


@each_control
@pytest.mark.parametrize("has_metadata", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_weights_with_no_convolution_load_inside_a_model(control, has_metadata, device):
    old = stored(control)
    weights = type(old["state_dict"])((f"0.{k}", x) for k, x in old["state_dict"].items())
    if has_metadata:
        weights._metadata = {"": {"version": 1}, "0": {"version": 1}}
    model = nn.Sequential(SFDALayer(16, 2, control=control, device=device))
    model.load_state_dict(weights, assign=device == "meta")
    assert len(weights) == len(old["state_dict"])
    y, state = model[0](old["x"][:, :5], old["state"])
    assert_close(torch.cat([y, model[0](old["x"][:, 5:], state)[0]], 1), old["y"])


@each_control
def test_a_layer_that_was_pickled_with_no_convolution(control):
    old, layer = stored(control), SFDALayer(16, 2, control=control, conv_size=1)
    assert list(layer.state_dict()) == list(old["state_dict"])
    layer.load_state_dict(old["state_dict"])
    weights = layer.state_dict()
    del layer.convolution, layer.max_beta, layer._layout, layer._version
    layer = reloaded(layer, weights_only=False)
    y, state = layer(old["x"], old["state"])
    assert_close(y, old["y"])
    assert state.shape == old["state"].shape
    for saved_again in weights, layer.state_dict():
        new = SFDALayer(16, 2, control=control)
        new.load_state_dict(saved_again)
        assert_close(new(old["x"], old["state"])[0], old["y"])


def test_weights_with_no_convolution_load_in_parts_and_beside_new_ones():
    old, layer = make(conv_size=1), make()
    layer.extra = nn.Parameter(torch.ones(1))
    for half in slice(None, 5), slice(5, None):
        weights = old.state_dict()
        for name in list(weights)[half]:
            del weights[name]
        layer.load_state_dict(weights, strict=False)
    x = tokens(2, 6)
    assert_close(layer(x)[0], old(x)[0])


def test_a_trained_convolution_is_never_lost():
    layer, other, x = make(max_beta=2), make(max_beta=2), tokens(2, 6)
    expected, weights = layer(x), reloaded(layer.state_dict())
    other.load_state_dict(weights)
    other.load_state_dict({"norm.weight": weights["norm.weight"]}, strict=False)
    for same in other, copy.deepcopy(layer), reloaded(layer, weights_only=False):
        assert_close(same(x), expected)
    del weights["convolution.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*convolution\.weight"):
        other.load_state_dict(weights)


@each_control
def test_device_and_dtype(control):
    layer = SFDALayer(8, 2, control=control, device="meta", dtype=torch.bfloat16)
    assert {(x.device.type, x.dtype) for x in layer.parameters()} == {("meta", torch.bfloat16)}
    layer = SFDALayer(8, 2, control=control, dtype=torch.bfloat16)
    x = torch.randn(6, 9, 8).bfloat16()
    y, state = layer(x, layer(x)[1], attention_mask=MASK)
    assert (y.dtype, state.real.dtype) == (torch.bfloat16, torch.float32)
    layer, x = layer.float(), x.float()
    assert_close(y.float(), layer(x, layer(x)[1], attention_mask=MASK)[0], rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.ones(1, 6)}, r"attention_mask has shape \(1, 6\)"),
        ({"attention_mask": torch.full((1, 5), -torch.inf)}, "other values than 0 and 1"),
        ({"attention_mask": torch.ones(1, 5), "cu_seqlens": [0, 3]}, "totals from 0 to 5"),
        ({"x": torch.zeros(1, 5, 8)}, "x has 8 channels; expected hidden_size, which is 10"),
        ({"state": torch.zeros(2, 2, 4, 7)}, r"expected \(1, 2, 6, 7\) or \(1, 2, 4, 7\)"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        make()(**{"x": tokens(1, 5)} | arguments)


@pytest.mark.parametrize(("name", "value"), [("conv_size", 0), ("max_beta", 0), ("max_beta", 2.1)])
def test_bad_options(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}"):
        make(**{name: value})
